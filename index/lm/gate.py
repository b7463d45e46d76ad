"""A small network that sets the mixing for each token, from what is known before the token is seen."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from index.lm.evidence import Evidence
from index.lm.mix import Mixture, Plain, gaps
from index.lm.rarity import BANDS

CANDIDATES = 64
"""The distinct values with the most support among the neighbours. Only these get a share."""
TRAITS, FEATURES, HIDDEN = 13, 24, 32
RANKS = (1, 7, 63, 511)
QUOTE_TOKENS, QUOTE_DISTANCE = 4, 0.55
"""A quoted row follows this many of the same tokens, within this share of the eighth neighbour's distance."""
_NOTHING = -1e4  # a logarithm that gives no share, and a finite gradient


class Inputs(NamedTuple):
    traits: Tensor
    """(n, candidates, TRAITS): what speaks for each."""
    features: Tensor
    """(n, FEATURES): of the query as a whole."""
    votes: Tensor
    """(n, candidates, 2): each one's log-probability by the plain formula's neighbours, and by the model."""
    masses: Tensor
    """(n, BANDS): the model's log-probability of each band of rarity."""
    values: Tensor
    """(n, candidates) int64."""


class Backers(NamedTuple):
    """Which neighbours stand behind which candidate."""

    ranks: Tensor
    """(n, candidates): the rank of each one's nearest neighbour."""
    firsts: Tensor
    """(n, k): for each neighbour, the rank of the nearest one that has its value."""
    portions: Tensor
    """(n, k): each neighbour's part of its value's support."""

    def divide(self, shares: Tensor) -> Tensor:
        """From (n, candidates) shares to the (n, k) shares of their neighbours."""
        return (
            torch.zeros_like(self.portions).scatter_(1, self.ranks, shares).gather(1, self.firsts)
            * self.portions
        )


def gate_inputs(evidence: Evidence, temperature: float) -> tuple[Inputs, Backers]:
    found, matches = evidence.neighbours, evidence.matches.float()
    present, closeness = found.ids >= 0, (gaps(found) / -temperature).clamp_(min=-20)
    # Each neighbour's share at three temperatures and with a bonus for a shared suffix, then plain counts.
    soft = torch.stack([closeness, 3 * closeness, 0.3 * closeness, closeness + matches], 1).softmax(2)
    support = torch.cat([soft, torch.stack([present, matches > 0, matches > 2], 1)], 1).mul_(present[:, None])
    firsts = _first_with_same_value(found.values, len(evidence.bands))
    totals = torch.zeros_like(support).scatter_add_(2, firsts[:, None].expand_as(support), support)
    longest = torch.zeros_like(matches).scatter_reduce_(1, firsts, matches, "amax")
    ranks = totals[:, 2:4].sum(1).topk(min(CANDIDATES, firsts.shape[1]), sorted=False).indices
    backers = Backers(ranks, firsts, support[:, 0] / totals[:, 0].gather(1, firsts).clamp_(min=1e-30))
    totals = totals.gather(2, ranks[:, None].expand(-1, totals.shape[1], -1))
    details = torch.stack([closeness, longest, evidence.expected], 1)
    nearest, longest, expected = details.gather(2, ranks[:, None].expand(-1, 3, -1)).unbind(1)
    share, real = totals[:, 0], totals[:, 4] > 0
    belief, logs = expected.exp() * real, (totals + 1e-6).log()
    more = [share, belief, expected.clamp(min=-25), longest, (-nearest).log1p(), ranks.log1p()]
    traits = torch.cat([logs[:, :4], totals[:, 4:].log1p(), torch.stack(more, 1)], 1).mT

    sums = torch.stack(
        [share * share, share * belief, belief, share.minimum(belief), share * longest], 1
    ).sum(2)
    singles = [(found.distances[:, 0].nan_to_num(posinf=0) / temperature).asinh(), evidence.confidence]
    spread = (-closeness[:, [min(rank, closeness.shape[1] - 1) for rank in RANKS]]).log1p()
    counts, masses = totals[:, 5:].sum(2).log1p(), (evidence.masses + 1e-30).log()
    features = [sums, torch.stack(singles, 1), spread, counts, masses.clamp(min=-12), evidence.familiarity]
    votes = torch.stack([logs[:, 0], expected], 2).masked_fill_(~real[..., None], _NOTHING)
    return Inputs(traits, torch.cat(features, 1), votes, masses, found.values.gather(1, ranks)), backers


def _first_with_same_value(values: Tensor, vocabulary: int) -> Tensor:
    ranks = torch.arange(values.shape[1], dtype=torch.int32, device=values.device).expand_as(values)
    table = ranks.new_empty(len(values), vocabulary)  # only the places that are written are read
    return table.scatter_reduce_(1, values, ranks, "amin", include_self=False).gather(1, values).long()


def _trust_quotes(evidence: Evidence, weight: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """(n,) λ and (n, k) shares, with half of all probability moved to a nearest row that the text quotes.

    The gate cannot learn this case, since tuning hides each query's own passage.
    """
    distances = evidence.neighbours.distances
    nearest, eighth = distances[:, 0], distances[:, min(7, distances.shape[1] - 1)].nan_to_num(posinf=0)
    quoted = (evidence.matches[:, 0] >= QUOTE_TOKENS) & (nearest >= 0) & (nearest < QUOTE_DISTANCE * eighth)
    trusting = shares * (weight / (1 + weight))[:, None]
    trusting[:, 0] += 1 / (1 + weight)
    return torch.where(quoted, (1 + weight) / 2, weight), torch.where(quoted[:, None], trusting, shares)


class Standardise(nn.Module):
    centre: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    def fit(self, samples: Tensor) -> None:
        spread, self.centre = torch.std_mean(samples.flatten(0, -2), 0)
        self.scale = 1 / spread.clamp(min=1e-2)

    def forward(self, inputs: Tensor) -> Tensor:
        # The bound keeps text unlike any that it was fitted on from driving the gate to extremes.
        return ((inputs - self.centre) * self.scale).clamp_(-5, 5)


class Gate(nn.Module):
    """Weighs each candidate's two votes, and each band of the model's own distribution. λ follows."""

    temperature: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("temperature", torch.ones(()))
        self.standard_traits, self.standard_features = Standardise(TRAITS), Standardise(FEATURES)
        self.query = nn.Sequential(nn.Linear(FEATURES, HIDDEN), nn.SiLU(), nn.Linear(HIDDEN, HIDDEN + BANDS))
        self.candidate, self.output = nn.Linear(TRAITS, HIDDEN), nn.Linear(HIDDEN, 2)

    @torch.no_grad()
    def start_from(self, plain: Plain, inputs: Inputs) -> None:
        """Begin close to the plain formula."""
        self.temperature.fill_(plain.temperature)
        self.standard_traits.fit(inputs.traits[::8])
        self.standard_features.fit(inputs.features)
        self.output.weight.zero_()
        self.output.bias.copy_(torch.tensor([plain.weight, 0.1]).logit(eps=0.02))

    def forward(self, evidence: Evidence) -> Mixture:
        inputs, backers = gate_inputs(evidence, float(self.temperature))
        weight, shares, tilts = self.decide(inputs)
        found = evidence.neighbours.ids[:, :1] >= 0
        weight, shares = _trust_quotes(evidence, weight, backers.divide(shares))
        return Mixture(weight, shares, evidence.neighbours.values, tilts * found, evidence.bands)

    def decide(self, inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
        """(n,) λ, (n, candidates) shares, and (n, BANDS) tilts."""
        query, tilts = self.query(self.standard_features(inputs.features)).split([HIDDEN, BANDS], 1)
        hidden = (self.candidate(self.standard_traits(inputs.traits)) + query[:, None]).relu_()
        scores = (self.output(hidden) + inputs.votes).flatten(1)
        retrieved, own = scores.logsumexp(1), (tilts + inputs.masses).logsumexp(1)
        shares = scores.softmax(1).view_as(inputs.votes).sum(2)
        # λ stays short of 1, so that no token becomes impossible.
        return (retrieved - own).clamp(max=12).sigmoid(), shares, tilts - own[:, None]
