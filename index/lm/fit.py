"""Fit the mixing on cached neighbours."""

from typing import NamedTuple

import torch
from torch import Tensor

from index.lm.calibrate import Examples
from index.lm.gate import Gate, Inputs, gate_inputs
from index.lm.mix import Mixer, Plain, gaps, interpolate, natural_temperature

STEPS, STEP_TOKENS = 250, 192
WEIGHTS = torch.tensor([0.005, 0.01, *(step / 50 for step in range(1, 50))])
# Work on this many queries at a time, whose neighbours fit in a CPU's cache.
CHUNK = 256


class Surface(NamedTuple):
    """The plain formula's perplexity at each temperature and weight."""

    temperatures: Tensor
    weights: Tensor
    perplexities: Tensor
    """(temperatures, weights)."""

    def best(self) -> Plain:
        row, column = divmod(int(self.perplexities.argmin()), len(self.weights))
        return Plain(float(f"{self.temperatures[row]:.4g}"), round(float(self.weights[column]), 3))


def sweep(examples: Examples) -> Surface:
    """Try temperatures from far below to far above the spread of the distances, whatever their scale."""
    temperatures = natural_temperature(examples.evidence.neighbours) * 2 ** torch.arange(-6, 4.1, 0.5)
    weights = WEIGHTS.to(examples.base.device)
    totals = torch.zeros(len(temperatures), len(weights), device=weights.device)
    for chunk in _chunks(examples):
        found = chunk.evidence.neighbours
        spread, right = gaps(found), (found.values == chunk.values[:, None]).float()
        for row, temperature in enumerate(temperatures.tolist()):
            # Below e^-80, exp is slow, and its result of no account.
            closeness = (spread / -temperature).clamp_(min=-80).exp_()
            retrieved = torch.linalg.vecdot(closeness, right) / closeness.sum(1).clamp(min=1)
            totals[row] += interpolate(chunk.base[:, None], retrieved[:, None], weights).sum(0)
    return Surface(temperatures, WEIGHTS, (totals / -len(examples.base)).exp().cpu())


def fit_gate(examples: Examples, start: Plain) -> Gate:
    chunks = [gate_inputs(chunk.evidence, start.temperature) for chunk in _chunks(examples)]
    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        traits, features = map(torch.cat, zip(*chunks, strict=True))
        found = examples.evidence.neighbours
        right = (found.values == examples.values[:, None]) & (found.ids >= 0)
        gate = Gate(start, features).to(features.device)
        optimiser = torch.optim.AdamW(gate.parameters(), weight_decay=0.1, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.02, STEPS, pct_start=0.1)
        for rows in torch.randint(len(right), (STEPS, STEP_TOKENS)).to(features.device):
            weight, shares = gate.decide(Inputs(traits[rows], features[rows]))
            retrieved = (shares * right[rows]).sum(1) + 1e-30  # the gradient of log 0 is not finite
            optimiser.zero_grad()
            interpolate(examples.base[rows], retrieved, weight).mean().neg().backward()
            optimiser.step()
            schedule.step()
    return gate.requires_grad_(False)


def perplexity(examples: Examples, mixer: Mixer | None = None) -> float:
    """Under a mixer, or of the model alone."""
    log_probs = [
        mixer(c.evidence).of_tokens(c.base, c.values) if mixer else c.base for c in _chunks(examples)
    ]
    return float(torch.cat(log_probs).double().mean().neg().exp())


def _chunks(examples: Examples) -> list[Examples]:
    return [examples.select(slice(start, start + CHUNK)) for start in range(0, len(examples.base), CHUNK)]
