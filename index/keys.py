"""Read a table's keys for indexing: a seeded sample, or a range in chunks that are read ahead."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from datastore.errors import UserError
from datastore.reader import Table

MOST_RUNS = 16_384
CHUNK_BYTES = {"cpu": 8 << 20, "cuda": 256 << 20}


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
    """The keys of rows [start, stop) as (n, d) float16 tensors, each read while the last is in use."""
    size = max(1, CHUNK_BYTES.get(device.type, CHUNK_BYTES["cpu"]) // (2 * table.dimension))

    def read(first: int) -> torch.Tensor:
        shape = min(size, stop - first), table.dimension
        keys = torch.empty(shape, dtype=torch.float16, pin_memory=device.type == "cuda")
        for batch in table.batches(first, first + len(keys)):
            keys.numpy()[batch.start - first :][: len(batch.keys)] = batch.keys
        return keys

    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(read, start)
        for first in range(start, stop, size):
            keys = coming.result()
            if first + size < stop:
                coming = reader.submit(read, first + size)
            yield _finite(keys.to(device, non_blocking=True), table)


def _finite(keys: torch.Tensor, table: Table) -> torch.Tensor:
    # With the sign cleared, only infinities and NaNs have bits this large. isfinite is ten times as slow.
    if (keys.view(torch.int16) & 0x7FFF).max() >= 0x7C00:
        raise UserError(f"{table.folder} holds keys that are not finite. Make them again, in float32.")
    return keys
