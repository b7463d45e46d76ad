"""Bring keys from the shards to the device, ahead of the computation that needs them."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from datastore.reader import Table
from datastore.threads import ahead

BLOCKS_AHEAD = {"cpu": 3, "cuda": 8}


def numbered(device: torch.device) -> torch.device:
    """Turn `cuda` into this thread's GPU, which it would not mean in another thread."""
    return torch.empty(0, device=device).device


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for each GPU, since torch caches freed memory separately for each stream."""
    return torch.cuda.Stream(device)


def _fetch(table: Table, rows: range, device: torch.device) -> Tensor:
    on_gpu = device.type == "cuda"
    keys = torch.empty((len(rows), table.dimension), dtype=torch.float16, pin_memory=on_gpu)
    table.read_keys(rows.start, keys.numpy())
    if not on_gpu:
        return keys
    # A blocking copy on a side stream holds up this thread alone.
    with torch.cuda.device(device), torch.cuda.stream(_side_stream(device)):
        return keys.to(device)


def stream(table: Table, rows: range, block_rows: int, device: torch.device) -> Iterator[tuple[int, Tensor]]:
    """The first row's number and the (m, d) float16 keys of each block of `rows`, in order."""
    starts = rows[::block_rows]
    parts = (range(start, min(start + block_rows, rows.stop)) for start in starts)
    fetch = functools.partial(_fetch, table, device=numbered(device))
    for start, keys in zip(starts, ahead(fetch, parts, BLOCKS_AHEAD[device.type]), strict=True):
        if keys.is_cuda:
            keys.record_stream(torch.cuda.current_stream(device))
        yield start, keys
