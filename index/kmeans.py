"""k-means in torch, on any device: over whole vectors for the lists, and over their slices for the codes."""

import torch
from torch import Tensor

from datastore.hardware import linear

CODEWORDS = 16


def tile_rows(width: int, device: torch.device) -> int:
    """How many rows of `width` scores to hold at once: within a CPU's cache, or enough to fill a GPU."""
    return max(256, (1 << (19 if device.type == "cpu" else 27)) // width)


def nearest_centroids(points: Tensor, centroids: Tensor, dtype: torch.dtype) -> Tensor:
    """(n,) int64: the nearest of (c, d) centroids to each of (n, d) points, multiplying in `dtype`."""
    weight, bias = centroids.to(dtype), (centroids.square().sum(1) / -2).to(dtype)
    # Each product lays the centroids out anew, which fewer rows would not repay.
    tiles = points.split(max(1024, tile_rows(len(centroids), points.device)))
    return torch.cat([_argmax(linear(tile.to(dtype), weight, bias)) for tile in tiles])


def _argmax(scores: Tensor) -> Tensor:
    """argmax of each row. On a CPU, NumPy's is vectorised and torch's is not."""
    return torch.from_numpy(scores.float().numpy().argmax(1)) if scores.is_cpu else scores.argmax(1)


def train_centroids(points: Tensor, count: int, rounds: int, dtype: torch.dtype) -> Tensor:
    """(count, d) float32 centroids of (n, d) float32 points, which are in random order."""
    centroids = points[:count].clone()
    for turn in range(rounds):
        owners = nearest_centroids(points, centroids, dtype)
        sizes = torch.bincount(owners, minlength=count)
        sums = torch.zeros_like(centroids).index_add_(0, owners, points)
        centroids = torch.where(sizes[:, None] > 0, sums / sizes[:, None], centroids)
        if turn < rounds - 1:
            unused = sizes == 0
            centroids[unused] = points.roll(-count * (turn + 1), 0)[: int(unused.sum())]
    return centroids


def nearest_codewords(points: Tensor, codebooks: Tensor) -> Tensor:
    """(n, m) uint8: the nearest of (m, 16, s) codewords to each slice of (n, m * s) float32 points."""
    slices, _, width = codebooks.shape
    bias = codebooks.square().sum(2, keepdim=True) / -2
    labels = torch.arange(CODEWORDS, dtype=torch.int32, device=points.device)[:, None]
    codes = []
    for tile in points.split(tile_rows(slices * CODEWORDS, points.device)):
        scores = torch.baddbmm(bias, codebooks, tile.T.contiguous().view(slices, width, -1))
        # Each score carries its codeword in its last four bits, so that the quick amax finds it.
        scores.view(torch.int32).bitwise_and_(-CODEWORDS).bitwise_or_(labels)
        codes.append((scores.amax(1).view(torch.int32) & (CODEWORDS - 1)).to(torch.uint8).T)
    return torch.cat(codes)


def train_codebooks(points: Tensor, slices: int, rounds: int) -> Tensor:
    """(slices, 16, s) float32 codewords for the slices of (n, slices * s) points in random order."""
    codebooks = points[:CODEWORDS].view(CODEWORDS, slices, -1).transpose(0, 1).contiguous()
    columns = points.view(len(points) * slices, -1).T.contiguous()
    firsts, count = CODEWORDS * torch.arange(slices, device=points.device), slices * CODEWORDS
    for _ in range(rounds):
        owners = (nearest_codewords(points, codebooks) + firsts).flatten()
        sums = torch.stack([owners.bincount(column, count) for column in columns], 1).view_as(codebooks)
        sizes = owners.bincount(minlength=count).view(slices, CODEWORDS, 1)
        codebooks = torch.where(sizes > 0, sums / sizes, codebooks)
    return codebooks
