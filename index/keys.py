"""Read a table's keys for indexing: a seeded sample, or a range in chunks that are read ahead."""

from collections.abc import Iterator

import numpy as np
import torch

from datastore.errors import UserError
from datastore.reader import Table
from index.engines.streaming import stream

MOST_RUNS = 16_384
CHUNK_BYTES = {"cpu": 8 << 20, "cuda": 32 << 20}


def sample_rows(start: int, stop: int, count: int, seed: int) -> np.ndarray:
    """Up to `count` distinct rows, spread over the whole of [start, stop), in random order.

    A large sample comes in short runs, so that the number of reads is bounded.
    """
    random = np.random.default_rng(seed)
    count = min(count, stop - start)
    runs = min(count, MOST_RUNS)
    taken = np.arange(runs + 1) * count // runs
    skipped = np.arange(runs + 1) * (stop - start - count) // runs
    gaps = random.integers(skipped[:-1], skipped[1:], endpoint=True)
    return random.permutation(start + np.arange(count) + np.repeat(gaps, np.diff(taken)))


def take(table: Table, rows: np.ndarray) -> torch.Tensor:
    """The (n, d) float16 keys of (n,) rows."""
    return _finite(torch.from_numpy(table.take(rows)), table)


def chunks(table: Table, start: int, stop: int, device: torch.device) -> Iterator[torch.Tensor]:
    """The keys of rows [start, stop) as (n, d) float16 tensors, read ahead of their use."""
    size = max(1, CHUNK_BYTES[device.type] // (2 * table.dimension))
    return (_finite(keys, table) for _, keys in stream(table, range(start, stop), size, device))


def _finite(keys: torch.Tensor, table: Table) -> torch.Tensor:
    # With the sign cleared, only infinities and NaNs have bits this large. isfinite is ten times as slow.
    if (keys.view(torch.int16) & 0x7FFF).max() >= 0x7C00:
        raise UserError(f"{table.folder} holds keys that are not finite. Make them again, in float32.")
    return keys
