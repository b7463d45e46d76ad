"""Exact search: every key against every query, in bounded memory."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from datastore.errors import UserError
from datastore.reader import Table
from index.config import Metric
from index.engines.choice import room_for_keys
from index.engines.queries import Neighbours, checked, in_rounds
from index.engines.scans import Scan, torch_scan, trusted_scan
from index.engines.scoring import Block, Probes, Scoring
from index.engines.shortlist import MAX_ROWS, Shortlist, capacity_for, ids_of, pack_run, scores_of, smallest
from index.engines.streaming import numbered, stream


@dataclass(frozen=True)
class Limits:
    """How the work is cut up. The defaults suit a CPU."""

    dtype: torch.dtype = torch.float32
    """Of keys on the device."""
    resident_bytes: int | None = 1 << 30
    """Keys up to this size stay on the device, and the rest stream. None is whatever a GPU has room for."""
    block_bytes: int = 12 << 20
    """Keys streamed at a time."""
    shortlist_bytes: int = 256 << 20
    """Sets how many queries share one pass over the keys."""
    tile_queries: int = 1024
    tile_scores: int = 4 << 20


GPU_LIMITS = Limits(torch.float16, None, 64 << 20, 1 << 30, tile_queries=8192, tile_scores=64 << 20)


class ExactSearch:
    """Distances are squared L2, or minus the inner product. Threads may share one instance."""

    def __init__(
        self, table: Table, metric: Metric, device: torch.device, limits: Limits | None = None
    ) -> None:
        if table.rows > MAX_ROWS:
            raise UserError(f"Exact search takes at most {MAX_ROWS:,} rows. Build an index and search that.")
        self.table, self.metric, self.device = table, metric, numbered(device)
        self.limits = limits or (GPU_LIMITS if device.type == "cuda" else Limits())
        self.rows = range(table.rows)
        self._lock = threading.Lock()
        self._loaded = False

    def search(self, queries: Tensor, k: int) -> Neighbours:
        """(n, min(k, rows)) float32 distances and int64 ids for (n, d) queries, nearest first."""
        queries = checked(queries, self.table.dimension, k, self.device)
        k = min(k, self.table.rows)
        starts = range(0, len(queries) if k else 0, self._queries_per_pass(k))
        return in_rounds(lambda some: self._answer(some, k), queries, k, starts)

    def _queries_per_pass(self, k: int) -> int:
        return max(1, self.limits.shortlist_bytes // (8 * (capacity_for(k) + self.table.dimension)))

    def _answer(self, queries: Tensor, k: int) -> Neighbours:
        self._load()
        probes = self._scoring.probes(queries)
        return self._neighbours(self._best(probes, k), probes)

    def _neighbours(self, best: Tensor, probes: Probes) -> Neighbours:
        return self._scoring.distances(scores_of(best), probes), ids_of(best)

    def _best(self, probes: Probes, k: int) -> Tensor:
        """(n, k) candidates among `self.rows`, best first, from one pass over the keys."""
        count, limits = len(probes.weights), self.limits
        if not self._streamed and k <= len(self.rows) <= limits.tile_scores // count:
            return smallest(pack_run(probes.scores(self._resident), self.rows.start), k, ordered=True)
        step, scan = limits.tile_queries, self._scan()
        parts = [probes.take(slice(start, start + step)) for start in range(0, count, step)]
        shortlists = [Shortlist(len(part.weights), k, self.device) for part in parts]
        for block in self._blocks():
            for shortlist, part in zip(shortlists, parts, strict=True):
                scan(shortlist, part, block, limits.tile_scores)
        return torch.cat([shortlist.best() for shortlist in shortlists])

    def _scan(self) -> Scan:
        if self.device.type != "cuda" or self.limits.dtype != torch.float16:
            return torch_scan
        with self._lock:
            return trusted_scan(self.device, self.table.dimension)

    def _blocks(self) -> Iterator[Block]:
        yield self._resident
        yield from self._stream(self._streamed)

    def _stream(self, rows: range) -> Iterator[Block]:
        block_rows = max(1, self.limits.block_bytes // (self.table.dimension * self.limits.dtype.itemsize))
        for start, keys in stream(self.table, rows, block_rows, self.device):
            yield self._scoring.block(start, keys)

    def _load(self) -> None:
        with self._lock:
            if not self._loaded:
                self._scoring = Scoring(self._centre(), self.metric, self.limits.dtype)
                budget = self.limits.resident_bytes
                budget = room_for_keys(self.device) if budget is None else budget
                fitting = budget // (self.table.dimension * self.limits.dtype.itemsize + 4)
                self._resident, self._streamed = self._hold(self.rows[:fitting]), self.rows[fitting:]
                self._loaded = True

    def _centre(self) -> Tensor:
        """The mean of about 16 runs of keys across the table: few reads, even from a remote store."""
        starts = range(0, self.table.rows, max(64, self.table.rows // 16))
        runs = [run.keys for start in starts for run in self.table.batches(start, start + 64)]
        return torch.from_numpy(np.concatenate(runs)).float().mean(dim=0).to(self.device)

    def _hold(self, rows: range) -> Block:
        keys = torch.empty((len(rows), self.table.dimension), dtype=self.limits.dtype, device=self.device)
        held = Block(rows.start, keys, torch.empty(len(rows), device=self.device))
        for block in self._stream(rows):
            place = held.part(block.start - rows.start, len(block.keys))
            place.keys.copy_(block.keys)
            place.biases.copy_(block.biases)
        return held
