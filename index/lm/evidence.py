"""All that is known about a token before it is seen: the model's prediction, and its neighbours."""

from typing import NamedTuple

import torch
from torch import Tensor

from index.search import Neighbours, Searcher

# How many of the latest tokens are compared with those before each neighbour.
HISTORY = 8
NO_TOKEN = -1


class Evidence(NamedTuple):
    neighbours: Neighbours
    """(n, k) each, nearest first."""
    matches: Tensor
    """(n, k) uint8: how many of the latest tokens also stand before the neighbour."""
    expected: Tensor
    """(n, k) float32: the model's log-probability of the neighbour's value."""
    confidence: Tensor
    """(n,) float32: the model's highest log-probability."""

    def select(self, rows: slice | Tensor) -> "Evidence":
        neighbours = Neighbours(*(part[rows] for part in self.neighbours))
        return Evidence(neighbours, self.matches[rows], self.expected[rows], self.confidence[rows])


class Retriever:
    def __init__(self, searcher: Searcher) -> None:
        self.searcher = searcher
        self._values = torch.from_numpy(searcher.table.values).to(searcher.device)

    def evidence(
        self,
        keys: Tensor,
        log_probs: Tensor,
        history: Tensor,
        k: int | None = None,
        hidden: Tensor | None = None,
    ) -> Evidence:
        """Search, and relate the neighbours to the model's own prediction.

        keys: (n, d). log_probs: (n, vocabulary) float32. history: (n, HISTORY), the latest token first and
        NO_TOKEN where there is none. hidden: (n, 2), a range of rows that each query must not find.
        """
        keys, k = keys.to(log_probs.device), k or self.searcher.options.k
        found = self.searcher.search(keys, k) if hidden is None else self._search_around(keys, k, hidden)
        matches = self._matches(found.ids.to(self._values.device), history.to(self._values.device))
        return Evidence(found, matches.to(keys.device), log_probs.gather(1, found.values), log_probs.amax(1))

    def _search_around(self, keys: Tensor, k: int, hidden: Tensor) -> Neighbours:
        distances, ids, values = self.searcher.search(keys, 2 * k)
        dropped = (hidden[:, :1] <= ids) & (ids < hidden[:, 1:])
        order = dropped.byte().argsort(dim=1, stable=True)[:, :k]
        fillers = zip((distances, ids, values), (torch.inf, -1, 0), strict=True)
        return Neighbours(*(part.masked_fill(dropped, filler).gather(1, order) for part, filler in fillers))

    def _matches(self, ids: Tensor, history: Tensor) -> Tensor:
        """A row's context is read from the values of the rows before it, so this needs no text."""
        matches = torch.zeros(ids.shape, dtype=torch.uint8, device=ids.device)
        # Few neighbours share even one token, and only those are read further.
        shared = (self._values[(ids - 1).clamp_(min=0)] == history[:, :1]) & (ids > 0)
        queries, ranks = shared.nonzero(as_tuple=True)
        before = ids[queries, ranks][:, None] - torch.arange(1, HISTORY + 1, device=ids.device)
        same = (self._values[before.clamp(min=0)] == history[queries]) & (before >= 0)
        matches[queries, ranks] = same.cumprod(1, dtype=torch.uint8).sum(1, dtype=torch.uint8)
        return matches


def histories(ids: Tensor) -> Tensor:
    """(batch, length, HISTORY): for each of (batch, length) tokens, it and those before, the latest first."""
    return torch.nn.functional.pad(ids, (HISTORY - 1, 0), value=NO_TOKEN).unfold(1, HISTORY, 1).flip(2)
