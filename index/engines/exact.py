"""Exact search: every key against every query, a block at a time."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from datastore.reader import Table
from index.engines.scoring import Block, Metric, Scoring
from index.engines.shortlist import Shortlist, checked, ids_of, scores_of
from index.engines.streaming import stream


@dataclass(frozen=True)
class Limits:
    dtype: torch.dtype = torch.float32
    resident_bytes: int = 1 << 30
    block_bytes: int = 12 << 20
    tile_scores: int = 4 << 20
    tile_queries: int = 1024
    shortlist_bytes: int = 256 << 20


class ExactSearch:
    def __init__(self, table: Table, metric: Metric, device: torch.device) -> None:
        self.table, self.metric, self.device = table, metric, device
        self.limits = Limits(torch.float32 if device.type == "cpu" else torch.float16)
        self._lock = threading.Lock()
        self._resident: list[Block] | None = None

    def search(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """(n, min(k, rows)) float32 distances and int64 ids for (n, d) queries, nearest first."""
        queries = checked(queries, self.table.dimension, k, self.device)
        k, limits = min(k, self.table.rows), self.limits
        distances = torch.empty((len(queries), k), device=self.device)
        ids = torch.empty_like(distances, dtype=torch.int64)
        if not distances.numel():
            return distances, ids
        self._load()
        step = max(1, limits.shortlist_bytes // (8 * (3 * k + 256)))
        for first in range(0, len(queries), step):
            parts = [self.scoring.probes(q) for q in queries[first : first + step].split(limits.tile_queries)]
            lists = [Shortlist(len(part.weights), k, 3 * k + 256, self.device) for part in parts]
            for block in self._blocks():
                for probes, shortlist in zip(parts, lists, strict=True):
                    for tile in block.split(limits.tile_scores // len(probes.weights)):
                        shortlist.offer(probes.scores(tile), tile.start)
            for probes, shortlist in zip(parts, lists, strict=True):
                best = shortlist.best()
                distances[first : first + len(best)] = self.scoring.distances(scores_of(best), probes)
                ids[first : first + len(best)] = ids_of(best)
                first += len(best)
        return distances, ids

    def _load(self) -> None:
        with self._lock:
            if self._resident is None:
                sample = self.table.take(np.linspace(0, self.table.rows - 1, 256).astype(np.int64))
                centre = torch.from_numpy(sample).to(self.device).float().mean(dim=0)
                self.scoring = Scoring(centre, self.metric, self.limits.dtype)
                row_bytes = self.table.dimension * self.limits.dtype.itemsize
                self._block_rows = self.limits.block_bytes // row_bytes
                self._kept = min(self.table.rows, self.limits.resident_bytes // row_bytes)
                self._resident = list(self._stream(range(self._kept)))

    def _stream(self, rows: range) -> Iterator[Block]:
        for start, keys in stream(self.table, rows, self._block_rows, self.device):
            yield self.scoring.block(start, keys)

    def _blocks(self) -> Iterator[Block]:
        yield from self._resident or []
        yield from self._stream(range(self._kept, self.table.rows))
