"""The k best candidates of each query, found by a running threshold rather than by repeated top-k.

A candidate is one int64, with its float32 score in the high half and its id in the low half. Integer order
is then score order, and of equal scores the lower id wins, however the search was split.
"""

import numpy as np
import torch
from torch import Tensor

MAX_ROWS = (1 << 32) - 1
MISSING = 0x7F800000_FFFFFFFF  # Score +inf, and the one id that no row has.


def _flip(bits: Tensor) -> Tensor:
    """Turn float32 bits into an int32 of the same order, or back."""
    return (bits >> 31).bitwise_and_(0x7FFFFFFF).bitwise_xor_(bits)


def pack(scores: Tensor, ids: Tensor) -> Tensor:
    """Candidates from float32 scores, and int64 ids that broadcast to them."""
    return _flip(scores.view(torch.int32)).long().bitwise_left_shift_(32).bitwise_or_(ids)


def pack_run(scores: Tensor, first_id: int) -> Tensor:
    """Candidates from the (n, m) scores of consecutive keys."""
    return pack(scores, torch.arange(first_id, first_id + scores.shape[1], device=scores.device))


def scores_of(candidates: Tensor) -> Tensor:
    return _flip((candidates >> 32).int()).view(torch.float32)


def ids_of(candidates: Tensor) -> Tensor:
    return candidates & MAX_ROWS


def ascending(numbers: Tensor) -> Tensor:
    """Each row, sorted. On a CPU, NumPy sorts and selects with vector instructions, and torch does not."""
    return torch.from_numpy(np.sort(numbers.numpy())) if numbers.is_cpu else numbers.sort().values


def smallest(candidates: Tensor, k: int, ordered: bool = False) -> Tensor:
    """The k best of each row of (n, at least k) candidates, which may be shuffled."""
    if not candidates.is_cpu:
        return candidates.topk(k, largest=False, sorted=ordered).values
    candidates.numpy().partition(k - 1)
    return ascending(candidates[:, :k]) if ordered else candidates[:, :k]


def _places_below(scores: Tensor, bounds: Tensor) -> Tensor:
    """Flat positions, in order, of the (n, m) scores below their row's (n, 1) bound."""
    if scores.is_cpu:
        return torch.from_numpy(np.flatnonzero(scores.numpy() < bounds.numpy()))
    return (scores < bounds).flatten().nonzero().flatten()


def capacity_for(k: int) -> int:
    return 4 * k + 256


class Shortlist:
    """Row i holds `counts[i]` candidates, then MISSING. No score from `bounds[i]` up can be in its best k."""

    def __init__(self, queries: int, k: int, device: torch.device) -> None:
        self.k, self.capacity = k, capacity_for(k)
        self.candidates = torch.full((queries, self.capacity), MISSING, device=device)
        self.counts = torch.zeros(queries, dtype=torch.int32, device=device)
        self.bounds = torch.full((queries,), torch.inf, device=device)
        self.seen = 0

    def offer(self, scores: Tensor, first_id: int) -> None:
        """Consider (n, m) scores of consecutive keys, whose ids are above all those seen."""
        (queries, width), device = scores.shape, scores.device
        unbounded = self.seen < self.k
        self.seen += width
        if unbounded:
            self.merge(torch.arange(queries, device=device), pack_run(scores, first_id))
            return
        places = _places_below(scores, self.bounds[:, None])
        rows = places // width
        edges = torch.searchsorted(rows, torch.arange(queries + 1, device=device))
        slots = (self.counts - edges[:-1])[rows] + torch.arange(len(rows), device=device)
        counts = self.counts + edges.diff().int()
        crowded = counts > self.capacity
        if crowded.any():
            self.merge(crowded.nonzero().flatten(), pack_run(scores[crowded], first_id))
            fits = (~crowded)[rows].nonzero().flatten()
            places, rows, slots = places[fits], rows[fits], slots[fits]
        self.candidates[rows, slots] = pack(scores.take(places), places - rows * width + first_id)
        self.counts = torch.where(crowded, self.counts, counts)
        self.tighten()

    def merge(self, rows: Tensor, candidates: Tensor) -> None:
        """Consider (len(rows), m) candidates, with no filter."""
        self._keep(rows, torch.cat([self._held(rows), candidates], dim=1))

    def tighten(self) -> None:
        """Cut rows of more than 2k candidates down to k, which lowers their bounds."""
        if len(rows := (self.counts > 2 * self.k).nonzero().flatten()):
            self._keep(rows, self._held(rows))

    def best(self) -> Tensor:
        """(n, k) candidates, best first. Nothing may be offered after this."""
        return smallest(self._held(slice(None)), self.k, ordered=True)

    def _held(self, rows: Tensor | slice) -> Tensor:
        return self.candidates[rows, : max(self.k, int(self.counts[rows].max()))]

    def _keep(self, rows: Tensor, candidates: Tensor) -> None:
        best = smallest(candidates, self.k)
        self.candidates[rows, : self.k] = best
        self.candidates[:, self.k :].index_fill_(0, rows, MISSING)
        self.counts.index_fill_(0, rows, self.k)
        self.bounds[rows] = scores_of(best.amax(dim=1))
