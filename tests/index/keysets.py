"""Keys shaped like a model's, and their neighbours by NumPy alone."""

import numpy as np


def clustered(rows, dimension=32, seed=0, domain=0, spread=6):
    """(rows, dimension) float16 keys near a `spread`-wide subspace, far from the origin.

    Keys of one `domain` share their clusters and subspace.
    """
    shape, random = np.random.default_rng(domain), np.random.default_rng([seed, domain])
    centres, basis = 3 * shape.normal(size=(200, spread)), shape.normal(size=(spread, dimension))
    latent = centres[random.integers(200, size=rows)] + random.normal(size=(rows, spread))
    return (latent @ basis + 0.05 * random.normal(size=(rows, dimension)) + 20).astype(np.float16)


def true_distances(queries, keys, metric="l2"):
    """(queries, rows) float64."""
    queries, keys = np.float64(queries), np.float64(keys)
    products = queries @ keys.T
    return -products if metric == "ip" else (queries**2).sum(1)[:, None] - 2 * products + (keys**2).sum(1)


def overlap(ids, queries, keys, nearest, metric="l2"):
    """The share of each query's true `nearest` rows that are among its `ids`."""
    truth = true_distances(queries, keys, metric).argsort(1)[:, :nearest]
    return np.mean([np.isin(true, found).mean() for true, found in zip(truth, np.asarray(ids), strict=True)])
