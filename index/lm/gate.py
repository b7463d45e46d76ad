"""A small network that sets the mixing for each token, from what is known before the token is seen."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from index.lm.evidence import HISTORY, Evidence
from index.lm.mix import Mixture, Plain, gaps

RANKS = (1, 3, 7, 31, 127, 1023)
TRAITS, FEATURES, HIDDEN = 4, 25, 48
# Temperatures further than the nearest neighbour. A missing one is put here, and so gets no share.
FAR = 1e4


class Inputs(NamedTuple):
    traits: Tensor
    """(n, TRAITS, k): what speaks for each neighbour. A share is the softmax of a weighted sum of these."""
    features: Tensor
    """(n, FEATURES): what decides those weights, and λ."""


def gate_inputs(evidence: Evidence, temperature: float) -> Inputs:
    found = evidence.neighbours
    closeness = (gaps(found) / -temperature).clamp_(min=-FAR)
    matches = evidence.matches.float()
    expected = evidence.expected.clamp(min=-20) / 4
    traits = torch.stack([closeness, matches.clamp(max=1), matches / 2, expected], 1)

    plain = torch.softmax(closeness, 1)
    agrees = (found.values == found.values[:, :1]).float()
    favourite = (evidence.expected == evidence.confidence[:, None]).float()
    per_neighbour = torch.stack([agrees, favourite, matches, expected, evidence.expected.exp()], 1)
    ranks = [min(rank, closeness.shape[1] - 1) for rank in RANKS]
    scalars = [
        (found.distances[:, 0].nan_to_num(posinf=0) / temperature).asinh(),
        evidence.confidence,
        evidence.confidence.exp(),
        plain[:, 0].log(),
        matches.amax(1),
        (matches >= HISTORY // 2).sum(1).log1p(),
    ]
    features = [
        torch.stack(scalars, 1),
        closeness[:, ranks].clamp(min=-100).neg().log1p(),
        (per_neighbour @ plain[:, :, None])[..., 0],
        per_neighbour[:, :, :16].mean(2),
        per_neighbour[:, 1:4, 0],
    ]
    return Inputs(traits, torch.cat(features, 1))


class Gate(nn.Module):
    """Sets λ, the temperature, and how much a shared suffix and the model's own belief favour a neighbour."""

    temperature: Tensor
    centre: Tensor
    scale: Tensor

    def __init__(self, start: Plain | None = None, features: Tensor | None = None) -> None:
        """It begins as the plain formula `start`, and standardises its input by (n, FEATURES) `features`."""
        super().__init__()
        start = start or Plain(1.0, 0.5)
        features = torch.eye(FEATURES) if features is None else features
        self.register_buffer("temperature", torch.tensor(start.temperature))
        self.register_buffer("centre", features.mean(0))
        self.register_buffer("scale", features.std(0).clamp(min=1e-3))
        self.hidden, self.output = nn.Linear(FEATURES, HIDDEN), nn.Linear(HIDDEN, 1 + TRAITS)
        with torch.no_grad():
            self.output.weight.zero_()
            self.output.bias.zero_()[0] = torch.tensor(start.weight).logit(eps=0.02)

    def forward(self, evidence: Evidence) -> Mixture:
        weight, shares = self.decide(gate_inputs(evidence, float(self.temperature)))
        found = evidence.neighbours.ids[:, 0] >= 0
        return Mixture(weight * found, shares * found[:, None], evidence.neighbours.values)

    def decide(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """(n,) λ and (n, k) shares."""
        # Bounds keep text unlike any that it was fitted on from driving it to extremes.
        features = ((inputs.features - self.centre) / self.scale).clamp(-5, 5)
        outputs = self.output(nn.functional.silu(self.hidden(features))).clamp(-8, 8)
        sharpness = outputs[:, 1:2].clamp(-4, 4).exp()
        scores = (torch.cat([sharpness, outputs[:, 2:]], 1)[:, None] @ inputs.traits)[:, 0]
        return outputs[:, 0].sigmoid(), torch.softmax(scores, 1)
