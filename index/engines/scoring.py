"""Distances as a matrix product that stays accurate when the keys share a large offset.

With c near the keys' mean, either distance is  weights · (key − c) + bias(key) + constant(query),
where the weights are a multiple of query − c. No large squares are left to cancel.

In float32 the keys are held centred. In float16 they are held as stored, since centring would round them a
second time and could overflow: only the query is rounded, and weights · c moves into its constant.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from datastore.errors import UserError
from datastore.hardware import linear
from index.config import Metric


def multiply(left: Tensor, right: Tensor) -> Tensor:
    """(b, n, d) times (b, m, d) as (b, n, m) float32, never rounded to the inputs' precision."""
    if left.is_cuda and left.dtype != torch.float32:
        return torch.bmm(left, right.mT, out_dtype=torch.float32)
    return torch.bmm(left.float(), right.float().mT)


class Block(NamedTuple):
    start: int
    """The number of the first row."""
    keys: Tensor
    """(m, d) float32 or float16."""
    biases: Tensor
    """(m,) float32."""

    def part(self, start: int, rows: int) -> Block:
        return Block(self.start + start, self.keys[start : start + rows], self.biases[start : start + rows])

    def split(self, rows: int) -> list[Block]:
        return [self.part(start, rows) for start in range(0, len(self.keys), rows)]


class Probes(NamedTuple):
    """Queries, ready to multiply."""

    weights: Tensor
    """(n, d), in the keys' dtype."""
    scales: Tensor
    """(n, 1) float32 powers of two, which float16 weights were divided by to stay in range."""
    constants: Tensor
    """(n, 1) float32, which turn scores into distances."""

    def take(self, rows: Tensor | slice) -> Probes:
        return Probes(*(field[rows] for field in self))

    def scores(self, block: Block) -> Tensor:
        """(n, m) float32."""
        if self.weights.dtype == torch.float32:
            return linear(self.weights, block.keys, block.biases)
        products = multiply(self.weights[None], block.keys[None])[0]
        return torch.addcmul(block.biases, products, self.scales, out=products)


class Scoring:
    """Prepares keys and queries around a (d,) float32 centre."""

    def __init__(self, centre: Tensor, metric: Metric, dtype: torch.dtype) -> None:
        self.centre, self.metric, self.dtype = centre, metric, dtype

    def block(self, start: int, keys: Tensor) -> Block:
        """From (m, d) float16 keys."""
        centred = keys.float().sub_(self.centre)
        biases = torch.linalg.vecdot(centred, centred if self.metric == "l2" else -self.centre)
        if not biases.isfinite().all():
            raise UserError("The store has keys that are NaN or infinite. Rebuild it with --dtype float32.")
        return Block(start, centred if self.dtype == torch.float32 else keys, biases)

    def probes(self, queries: Tensor) -> Probes:
        """From (n, d) float32 queries."""
        weights = (self.centre - queries) * (2 if self.metric == "l2" else 1)
        scales = torch.ones_like(weights[:, :1])
        if self.dtype == torch.float16:
            largest = weights.abs().amax(dim=1, keepdim=True).clamp(min=2**-64)
            scales = torch.ldexp(scales, torch.frexp(largest).exponent - 14)
            weights = (weights / scales).half()
        # Constants come from the rounded weights, so that rounding only nudges the query.
        rounded, centre = weights.double() * scales, self.centre.double()
        constants = rounded.square().sum(dim=1) / 4 if self.metric == "l2" else (rounded - centre) @ centre
        if self.dtype == torch.float16:
            constants -= rounded @ centre
        return Probes(weights.contiguous(), scales, constants.float()[:, None])

    def distances(self, scores: Tensor, probes: Probes) -> Tensor:
        distances = scores + probes.constants
        return distances.clamp_(min=0) if self.metric == "l2" else distances
