"""Mix a model's distribution with its neighbours' values."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from index.lm.evidence import Evidence
from index.search import Neighbours


class Mixture(NamedTuple):
    """p(y) = (1 - weight) * p_model(y) + weight * the shares of the neighbours whose value is y."""

    weight: Tensor
    """(n,) λ. It is 0 for a query without neighbours."""
    shares: Tensor
    """(n, k), each row summing to 1, or to 0 without neighbours."""
    values: Tensor
    """(n, k) int64."""
    tilts: Tensor | None = None
    """(n, BANDS): added to the model's log-probabilities in each band of rarity. They still sum to 1."""
    bands: Tensor | None = None
    """(vocabulary,)."""

    def of_tokens(self, base: Tensor, tokens: Tensor, bands: Tensor | None = None) -> Tensor:
        """(n,) log-probabilities of (n,) tokens, whose log-probabilities under the model are `base`.

        bands: (n,), the tokens' bands, where they are not those of the whole store.
        """
        if self.tilts is not None and self.bands is not None:
            base = (
                base + self.tilts.gather(1, (self.bands[tokens] if bands is None else bands)[:, None])[:, 0]
            )
        return interpolate(base, share_of(self.shares, self.values, tokens), self.weight)

    def of_vocabulary(self, log_probs: Tensor) -> Tensor:
        """(n, vocabulary) log-probabilities, from the model's."""
        if self.tilts is not None and self.bands is not None:
            log_probs = log_probs + self.tilts.gather(1, self.bands.expand_as(log_probs))
        # Only the neighbours' values need more than a shift.
        totals = torch.zeros_like(log_probs).scatter_add_(1, self.values, self.shares).gather(1, self.values)
        mixed = interpolate(log_probs.gather(1, self.values), totals, self.weight[:, None])
        return (log_probs + torch.log1p(-self.weight[:, None])).scatter_(1, self.values, mixed)


class Mixer(Protocol):
    def __call__(self, evidence: Evidence) -> Mixture: ...


@dataclass(frozen=True)
class Plain:
    """The kNN-LM formula, with one temperature and weight for every token."""

    temperature: float
    weight: float

    def __call__(self, evidence: Evidence) -> Mixture:
        found = evidence.neighbours
        return Mixture(self.weight * (found.ids[:, 0] >= 0), shares(found, self.temperature), found.values)


def gaps(neighbours: Neighbours) -> Tensor:
    """(n, k): how much farther each neighbour is than the nearest. It is +inf for a missing one."""
    return neighbours.distances - neighbours.distances[:, :1].nan_to_num(posinf=0)


def shares(neighbours: Neighbours, temperature: float) -> Tensor:
    """(n, k): softmax(-distance / temperature). A missing neighbour gets 0."""
    return torch.softmax(gaps(neighbours) / -temperature, 1).nan_to_num_()


def share_of(shares: Tensor, values: Tensor, tokens: Tensor) -> Tensor:
    """(n,): the shares of each query's neighbours whose value is its token."""
    return (shares * (values == tokens[:, None])).sum(1)


def interpolate(base: Tensor, retrieved: Tensor, weight: Tensor) -> Tensor:
    """log((1 - weight) * exp(base) + weight * retrieved), in which no small probability underflows."""
    return torch.logaddexp(base + torch.log1p(-weight), (weight * retrieved).log())


def natural_temperature(neighbours: Neighbours) -> float:
    """A temperature from the distances alone, for when there is nothing to fit on."""
    spread = gaps(neighbours)[:, min(31, neighbours.ids.shape[1] - 1)]
    spread = spread[spread.isfinite() & (spread > 0)]
    return float(spread.median()) / 3 if len(spread) else 1.0
