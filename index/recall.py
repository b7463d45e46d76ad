"""Measure an index against exact search, and set its search effort."""

from typing import Any

import faiss
import numpy as np
import torch

from datastore.reader import Table
from index import keys
from index.config import Metric
from index.engines.exact import ExactSearch

QUERIES = 256
NEAREST = 32
DEPTH = 1024
NEARBY_ROWS = 1024


class Exam:
    """Keys of rows from `start` on as queries, and their true neighbours."""

    def __init__(self, table: Table, metric: Metric, device: torch.device, seed: int, start: int = 0) -> None:
        self.rows = keys.sample_rows(start, table.rows, QUERIES, seed + 1)
        self.queries = keys.take(table, self.rows).float()
        self.radius = min(NEARBY_ROWS, table.rows // 16)
        self.depth = min(DEPTH, table.rows)
        _, ids = ExactSearch(table, metric, device).search(self.queries.to(device), self.depth)
        self.truth = self._nearest(ids.cpu().numpy())

    def _nearest(self, ids: np.ndarray) -> list[np.ndarray]:
        fair = (ids >= 0) & (np.abs(ids - self.rows[:, None]) > self.radius)
        return [row[keep][:NEAREST] for row, keep in zip(ids, fair, strict=True)]

    def recall(self, index: Any) -> float:
        found = index.search(self.queries.numpy(), self.depth)[1]
        hits = sum(np.isin(true, row).sum() for true, row in zip(self.truth, found, strict=True))
        total = sum(map(len, self.truth))
        return float(hits / total) if total else 1.0


def set_effort(index: Any, exam: Exam) -> float:
    """Set the least effort that reaches the target, and return its recall."""
    ivf = faiss.try_extract_index_ivf(index)
    if ivf is None:
        return exam.recall(index)
    for nprobe in (4, 6, 8, 12, 16, 24, 32, 48, 64):
        ivf.nprobe = min(nprobe, ivf.nlist)
        if (recall := exam.recall(index)) >= 0.9:
            break
    return recall
