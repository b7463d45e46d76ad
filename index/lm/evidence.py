"""All that is known about a token before it is seen: the model's prediction, and its neighbours."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from index.lm.rarity import Rarity
from index.search import Neighbours, Searcher

# How many of the latest tokens are known, and how many are compared with those before each neighbour.
HISTORY, SUFFIX = 64, 8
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
    masses: Tensor
    """(n, BANDS) float32: the model's probability of each band of rarity."""
    familiarity: Tensor
    """(n, 3) float32: how common the latest tokens are in the store."""
    bands: Tensor
    """(vocabulary,) int64: each token's band of rarity. All queries share it."""

    def select(self, rows: slice | Tensor) -> Evidence:
        neighbours = Neighbours(*(part[rows] for part in self.neighbours))
        return Evidence._make([neighbours, *(part[rows] for part in self[1:-1]), self.bands])


class Retriever:
    def __init__(self, searcher: Searcher) -> None:
        self.searcher = searcher
        self._values = values = searcher.values
        # Not through self: a cycle would keep a replaced index in memory.
        self._rarity = functools.cache(
            lambda size, device: Rarity(values.bincount(minlength=size).to(device))
        )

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
        NO_TOKEN where there is none. hidden: (n, 2), for queries that follow one another in the store, the
        range of rows that each must not know of.
        """
        device, k = log_probs.device, k or self.searcher.options.k
        rarity = self._rarity(log_probs.shape[1], device)
        if hidden is None:
            found = self.searcher.search(keys.to(device), k)
        else:
            found = self._search_around(keys.to(device), k, hidden)
            rarity = rarity.without(self._values[max(int(hidden.min()), 0) : int(hidden.max())])
        matches = self._matches(
            found.ids.to(self._values.device), history[:, :SUFFIX].to(self._values.device)
        )
        model_view = log_probs.gather(1, found.values), log_probs.amax(1), rarity.masses(log_probs)
        return Evidence(
            found, matches.to(device), *model_view, rarity.familiarity(history.to(device)), rarity.bands
        )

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
        before = ids[queries, ranks][:, None] - torch.arange(1, SUFFIX + 1, device=ids.device)
        same = (self._values[before.clamp(min=0)] == history[queries]) & (before >= 0)
        matches[queries, ranks] = same.cumprod(1, dtype=torch.uint8).sum(1, dtype=torch.uint8)
        return matches


def histories(ids: Tensor) -> Tensor:
    """(batch, length, HISTORY): for each of (batch, length) tokens, it and those before, the latest first."""
    return torch.nn.functional.pad(ids, (HISTORY - 1, 0), value=NO_TOKEN).unfold(1, HISTORY, 1).flip(2)
