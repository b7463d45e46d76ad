"""What every engine does with its queries: check them, and answer them a bounded number at a time."""

from collections.abc import Callable

import torch
from torch import Tensor

from datastore.errors import UserError

# (n, k) float32 distances and (n, k) int64 ids, nearest first.
Neighbours = tuple[Tensor, Tensor]


def checked(queries: Tensor, dimension: int, k: int, device: torch.device) -> Tensor:
    """(n, d) float32 queries on the device."""
    if k < 1:
        raise UserError(f"k is {k}. Ask for at least one neighbour.")
    if queries.shape[1:] != (dimension,):
        raise UserError(
            f"Queries have shape {tuple(queries.shape)}, but keys have width {dimension}. "
            "Use the model and layer that built the store."
        )
    queries = queries.detach().to(device, torch.float32).contiguous()
    if not queries.sum().isfinite():
        raise UserError("A query holds NaN or infinity. Run the model with --dtype float32 or bfloat16.")
    return queries


def nothing_found(queries: Tensor, k: int) -> Neighbours:
    distances = queries.new_full((len(queries), k), torch.inf)
    return distances, torch.full_like(distances, -1, dtype=torch.int64)


def in_rounds(answer: Callable[[Tensor], Neighbours], queries: Tensor, k: int, starts: range) -> Neighbours:
    """Join the answers to `starts.step` queries at a time. Rounds past the last query are given none."""
    # A caller's autocast would round the products.
    with torch.autocast(queries.device.type, enabled=False):
        if len(starts) == 1:
            return answer(queries)
        distances, ids = nothing_found(queries, k)
        for start in starts:
            rows = slice(start, start + starts.step)
            distances[rows], ids[rows] = answer(queries[rows])
        return distances, ids
