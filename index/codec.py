"""Turn keys into codes, in torch on any device: reduce each, pick its list, and quantise what is left."""

from dataclasses import dataclass

import torch
from torch import Tensor

from datastore.hardware import linear, resolve_dtype
from index import kmeans
from index.config import Metric
from index.recipe import Compressed

COVARIANCE_ROWS = 8192
CODEBOOK_ROWS = 4096
CENTROID_ROUNDS = 5
CODEBOOK_ROUNDS = 8


def product_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where it is quick. Never float16, whose range is too small for squared distances."""
    return torch.bfloat16 if resolve_dtype("auto", device) == torch.bfloat16 else torch.float32


@dataclass(frozen=True)
class Codec:
    """All float32. Keys are centred first, or half precision would lose them to their common offset."""

    mean: Tensor
    """(d,)"""
    rotation: Tensor
    """(r, d), with orthonormal rows."""
    centroids: Tensor
    """(lists, r)"""
    codebooks: Tensor
    """(slices, 16, r / slices)"""
    residual: bool = True
    """Whether a code stands for a point less its list's centroid, or for the point."""

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.mean, self.rotation, self.centroids, self.codebooks

    def to(self, device: torch.device) -> Codec:
        mean, rotation, centroids, codebooks = (tensor.to(device) for tensor in self.tensors)
        return Codec(mean, rotation, centroids, codebooks, self.residual)

    def encode(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        """The (n,) int32 lists and (n, slices / 2) uint8 codes of (n, d) keys, low nibble first."""
        points = _reduce(keys, self.mean, self.rotation)
        lists = kmeans.nearest_centroids(points, self.centroids, product_dtype(keys.device))
        if self.residual:
            points -= self.centroids.index_select(0, lists)
        codes = kmeans.nearest_codewords(points, self.codebooks)
        return lists.int(), codes[:, 0::2] | (codes[:, 1::2] << 4)


def train_codec(sample: Tensor, recipe: Compressed, metric: Metric, seed: int) -> Codec:
    """Train on (n, d) float16 keys in random order, on their device."""
    few = sample[: max(COVARIANCE_ROWS, 8 * sample.shape[1])].float()
    mean = few.mean(0)
    # An inner product depends on the keys' offset, and a distance does not.
    axes = _principal_axes(few - mean if metric == "l2" else few, recipe.width)
    # Mixing the axes gives every slice an equal share of the variance.
    noise = torch.randn(recipe.width, recipe.width, generator=torch.Generator().manual_seed(seed))
    rotation = torch.linalg.qr(noise).Q.to(axes.device) @ axes

    points, dtype = _reduce(sample, mean, rotation), product_dtype(sample.device)
    centroids = kmeans.train_centroids(points, recipe.lists, CENTROID_ROUNDS, dtype)
    last = points[-CODEBOOK_ROWS:]
    if recipe.residual:
        last = last - centroids[kmeans.nearest_centroids(last, centroids, dtype)]
    codebooks = kmeans.train_codebooks(last, recipe.slices, CODEBOOK_ROUNDS)
    return Codec(mean, rotation, centroids, codebooks, recipe.residual)


def _principal_axes(points: Tensor, count: int) -> Tensor:
    """(count, d): the directions along which (n, d) points are longest."""
    columns = points.T.contiguous()
    axes: Tensor = torch.linalg.eigh(linear(columns, columns) / len(points)).eigenvectors
    return axes[:, -count:].T.contiguous()


def _reduce(keys: Tensor, mean: Tensor, rotation: Tensor) -> Tensor:
    """(n, r) float32 points of (n, d) keys."""
    weight = rotation.to(product_dtype(keys.device))
    points = torch.empty(len(keys), len(rotation), device=keys.device)
    rows = kmeans.tile_rows(len(mean), keys.device)
    for tile, reduced in zip(keys.split(rows), points.split(rows), strict=True):
        reduced.copy_(linear(tile.to(torch.float32, copy=True).sub_(mean).to(weight.dtype), weight))
    return points
