"""Measure an index against exact search, and set its search effort."""

import dataclasses
from typing import Any

import faiss
import numpy as np
import torch

from datastore.manifest import Manifest
from datastore.reader import Table
from index import keys
from index.config import Metric
from index.engines.exact import GPU_LIMITS, ExactSearch, Limits

QUERIES = 512
NEAREST = 32
DEPTH = 1024
NEARBY_ROWS = 1024
"""Rows this close to a query's own share its context, so they do not count as its neighbours."""
SCANNED_ROWS = 4_000_000
EFFORTS = (4, 6, 8, 10, 12, 14, 16, 20, 24, 32, 48, 64)


class Exam:
    """The keys of some rows from `start` on as queries, and their true neighbours.

    Of a large store only one row in `step` is scanned. The nearest 32 / step of those are about a fair
    sample of the nearest 32 of all.
    """

    def __init__(self, table: Table, metric: Metric, device: torch.device, seed: int, start: int = 0) -> None:
        self.rows = keys.sample_rows(start, table.rows, QUERIES, seed + 1)
        self.queries = keys.take(table, self.rows).float()
        self.radius, self.depth = min(NEARBY_ROWS, table.rows // 16), min(DEPTH, table.rows)
        scanned, numbers = _thinned(table, min(-(-table.rows // SCANNED_ROWS), NEAREST))
        limits = dataclasses.replace(GPU_LIMITS if device.type == "cuda" else Limits(), resident_bytes=0)
        ids = ExactSearch(scanned, metric, device, limits).search(self.queries, self.depth)[1]
        count = max(1, round(NEAREST * scanned.rows / table.rows))
        self.truth = [row[:count] for row in self._fair(numbers[ids.cpu().numpy()])]

    def recall(self, index: Any, among: int = DEPTH) -> float:
        """The share of the true neighbours that are among the index's first `among`."""
        found = self._fair(index.search(self.queries.numpy(), self.depth)[1])
        hits = sum((true[:, None] == row[:among]).sum() for true, row in zip(self.truth, found, strict=True))
        total = sum(map(len, self.truth))
        return float(hits / total) if total else 1.0

    def _fair(self, ids: np.ndarray) -> list[np.ndarray]:
        distant = np.abs(ids - self.rows[:, None]) > self.radius
        return [row[keep] for row, keep in zip(ids, distant, strict=True)]


def _thinned(table: Table, step: int) -> tuple[Table, np.ndarray]:
    """A table of every `step`th record batch, and the (rows,) numbers that its rows have in the whole."""
    batches = [(shard, batch) for shard in table.manifest.shards for batch in shard.batches]
    starts = np.cumsum([0, *(batch[0] for _, batch in batches)])
    shards = [dataclasses.replace(shard, rows=batch[0], batches=[batch]) for shard, batch in batches[::step]]
    numbers = np.concatenate([np.arange(*starts[at : at + 2]) for at in range(0, len(batches), step)])
    return Table(table.folder, Manifest(len(numbers), shards), table.dimension, table.indexes), numbers


def set_effort(index: Any, exam: Exam) -> float:
    """Set the least nprobe that reaches the target recall, or else nearly the best. Returns its recall."""
    ivf = faiss.try_extract_index_ivf(index)
    if ivf is None:
        return exam.recall(index)
    # Without residuals, all lists share one table of distances, so a further one costs little.
    target = 0.95 if ivf.by_residual else 0.975
    recalls = {}
    for nprobe in sorted({min(effort, ivf.nlist) for effort in EFFORTS}):
        ivf.nprobe = nprobe
        recalls[nprobe] = exam.recall(index)
        if recalls[nprobe] >= target:
            return recalls[nprobe]
    ivf.nprobe = min(nprobe for nprobe, recall in recalls.items() if recall >= max(recalls.values()) - 0.01)
    return recalls[ivf.nprobe]
