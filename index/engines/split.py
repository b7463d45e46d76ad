"""Exact search with the keys split over ranks, so that several GPUs hold a store that one cannot."""

import torch
from torch import Tensor

from datastore.errors import UserError
from datastore.ranks import Ranks
from datastore.reader import Table
from index.config import Metric
from index.engines.exact import ExactSearch, Limits
from index.engines.queries import Neighbours, checked, in_rounds
from index.engines.shortlist import smallest

FINISHED = 0
"""The k of a rank that has no more queries."""


class SplitSearch(ExactSearch):
    """Each rank reads only its share of the keys, and gets the answers that `ExactSearch` would give it.

    Each rank calls `search` as often as it needs, from one thread and with the same k, and then `finish`.
    """

    def __init__(self, table: Table, metric: Metric, ranks: Ranks, limits: Limits | None = None) -> None:
        super().__init__(table, metric, ranks.device, limits)
        self.ranks = ranks
        self.rows = range(*(table.rows * rank // ranks.count for rank in (ranks.index, ranks.index + 1)))

    def search(self, queries: Tensor, k: int) -> Neighbours:
        queries = checked(queries, self.table.dimension, k, self.device)
        return self._search_together(queries, self._agree_on(k))

    def finish(self) -> None:
        """Search this rank's keys for the others, until they have finished too."""
        while k := self._agree_on(FINISHED):
            self._search_together(torch.empty((0, self.table.dimension), device=self.device), k)

    def _agree_on(self, k: int) -> int:
        wanted = set(self.ranks.numbers(k)) - {FINISHED}
        if len(wanted) > 1:
            raise UserError(f"The ranks ask for {sorted(wanted)} neighbours. Give them all the same k.")
        return max(wanted, default=FINISHED)

    def _search_together(self, queries: Tensor, k: int) -> Neighbours:
        k = min(k, self.table.rows)
        most = max(self.ranks.numbers(len(queries))) if k else 0
        starts = range(0, most, max(1, self._queries_per_pass(k) // self.ranks.count))
        try:
            return in_rounds(lambda some: self._answer(some, k), queries, k, starts)
        except torch.OutOfMemoryError as error:  # a retry by this rank alone would be out of step
            raise UserError("A GPU ran out of memory while searching. Lower --k, or free some.") from error

    def _answer(self, queries: Tensor, k: int) -> Neighbours:
        self._load()
        counts = self.ranks.numbers(len(queries))
        own = [len(queries)] * self.ranks.count
        everyones = self.ranks.swap(queries.repeat(self.ranks.count, 1), own, counts)
        found = self.ranks.swap(self._best(self._scoring.probes(everyones), k), counts, own)
        best = smallest(torch.cat(found.split(own), dim=1), k, ordered=True)
        return self._neighbours(best, self._scoring.probes(queries))
