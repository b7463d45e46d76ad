"""Fit the mixing on cached neighbours."""

from typing import NamedTuple

import torch
from torch import Tensor

from index.lm.calibrate import Examples
from index.lm.gate import Gate, Inputs, gate_inputs
from index.lm.mix import Plain, gaps, interpolate, natural_temperature, share_of

EPOCHS, MOST_STEPS = 3, 1000
STEP_TOKENS, FOREIGN_TOKENS = 128, 16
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


@torch.inference_mode(False)
def fit_gate(examples: Examples, foreign: Examples, start: Plain) -> Gate:
    """Learn to predict the examples, and to leave the model alone on foreign text."""
    own, device = len(examples.base), examples.base.device
    inputs = _inputs([examples, foreign], start.temperature)
    steps = min(MOST_STEPS, 100 + EPOCHS * own // STEP_TOKENS)
    with torch.enable_grad(), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        batches = torch.randint(own, (steps, STEP_TOKENS))
        if len(foreign.base):
            batches = torch.cat([batches, own + torch.randint(len(foreign.base), (steps, FOREIGN_TOKENS))], 1)
        gate = Gate().to(device)
        gate.start_from(start, inputs)
        optimiser = torch.optim.AdamW(gate.parameters(), weight_decay=0.05, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.02, steps, pct_start=0.1)
        for rows in batches.to(device):
            batch = Inputs(*(part.index_select(0, rows) for part in inputs))
            weight, _, tilts = decision = gate.decide(batch)
            likelihood = _log_probs(decision, batch, examples, rows[:STEP_TOKENS])
            # What the gate would cost, at most, if the model were right.
            meddling = -torch.log1p(-weight) - (batch.masses.exp() * tilts).sum(1)
            optimiser.zero_grad()
            ((meddling[STEP_TOKENS:].sum() - likelihood.sum()) / STEP_TOKENS).backward()
            optimiser.step()
            schedule.step()
    return gate.requires_grad_(False)


def _inputs(groups: list[Examples], temperature: float) -> Inputs:
    chunks = [gate_inputs(chunk.evidence, temperature)[0] for group in groups for chunk in _chunks(group)]
    return Inputs(*map(torch.cat, zip(*chunks, strict=True)))


def _log_probs(decision: tuple[Tensor, ...], inputs: Inputs, examples: Examples, rows: Tensor) -> Tensor:
    """Of some examples' values. The gate's decision and inputs begin with those examples."""
    weight, shares, tilts, values = (part[: len(rows)] for part in (*decision, inputs.values))
    base = examples.base[rows] + tilts.gather(1, examples.bands[rows, None])[:, 0]
    retrieved = share_of(shares, values, examples.values[rows])
    return interpolate(base, retrieved + 1e-20, weight.clamp(min=1e-10))  # log 0 has no finite gradient


def perplexity(examples: Examples, mixer: Plain | Gate | None = None) -> float:
    """Under a mixer, or of the model alone."""
    log_probs = examples.base
    if mixer:
        mixtures = ((chunk, mixer(chunk.evidence)) for chunk in _chunks(examples))
        log_probs = torch.cat(
            [mix.of_tokens(chunk.base, chunk.values, chunk.bands) for chunk, mix in mixtures]
        )
    return float(log_probs.double().mean().neg().exp())


def _chunks(examples: Examples) -> list[Examples]:
    return [examples.select(slice(start, start + CHUNK)) for start in range(0, len(examples.base), CHUNK)]
