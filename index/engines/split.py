"""Exact search with the keys split over ranks, so that several GPUs hold a store that one cannot."""

import torch
import torch.distributed as dist
from torch import Tensor

from datastore.errors import UserError
from datastore.ranks import Ranks
from datastore.reader import Table
from index.config import Metric
from index.engines.exact import ExactSearch, Limits
from index.engines.queries import Neighbours, checked, in_rounds
from index.engines.shortlist import smallest


class SplitSearch(ExactSearch):
    """Each rank reads only its share of the keys, and gets the answers that `ExactSearch` would give it.

    `search` is a collective: all ranks call it together, from one thread, with the same k. Each brings its
    own queries, and one that has run out brings a (0, d) tensor.
    """

    def __init__(self, table: Table, metric: Metric, ranks: Ranks, limits: Limits | None = None) -> None:
        super().__init__(table, metric, ranks.device, limits)
        self.ranks = ranks
        self.rows = range(*(table.rows * rank // ranks.count for rank in (ranks.index, ranks.index + 1)))

    def search(self, queries: Tensor, k: int) -> Neighbours:
        try:
            queries = checked(queries, self.table.dimension, k, self.device)
        except UserError:
            self._from_all(0)  # Or the others would wait for this rank for ever.
            raise
        if set(self._from_all(k)) != {k}:
            raise UserError(
                "Another rank had bad queries or a different k. See its message, or give all one k."
            )
        k = min(k, self.table.rows)
        most = max(self._from_all(len(queries))) if k else 0
        starts = range(0, most, max(1, self._queries_per_pass(k) // self.ranks.count))
        return in_rounds(lambda some: self._answer(some, k), queries, k, starts)

    def _answer(self, queries: Tensor, k: int) -> Neighbours:
        self._load()
        counts = self._from_all(len(queries))
        own = [len(queries)] * self.ranks.count
        everyones = self._exchange(queries.repeat(self.ranks.count, 1), own, counts)
        found = self._exchange(self._best(self._scoring.probes(everyones), k), counts, own)
        best = smallest(torch.cat(found.split(own), dim=1), k, ordered=True)
        return self._neighbours(best, self._scoring.probes(queries))

    def _from_all(self, number: int) -> list[int]:
        ones = [1] * self.ranks.count
        return self._exchange(
            torch.full((self.ranks.count,), number, device=self.device), ones, ones
        ).tolist()

    def _exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send each rank the next `sent[rank]` rows, and join the `received[rank]` that come from each."""
        if not dist.is_initialized() or dist.get_world_size() != self.ranks.count:  # This rank is alone.
            return rows
        result = rows.new_empty((sum(received), *rows.shape[1:]))
        dist.all_to_all_single(result, rows.contiguous(), received, sent)
        return result
