"""Keys that resemble a model's: clustered, of low intrinsic dimension, and far from the origin."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from datastore import records
from datastore.manifest import MANIFEST, SETTINGS, Fingerprint, Manifest, Settings, shard_name
from datastore.reader import Store
from datastore.shard import BATCH_BYTES, SHARD_BYTES, ShardWriter, row_bytes
from datastore.storage import Folder
from datastore.windows import Windowing

CLUSTERS = 4096
INTRINSIC_DIMENSION = 48
NOISE = 0.1


def generate(rows: int, dimension: int, seed: int, device: torch.device) -> Tensor:
    """(rows, dimension) float16. Every seed draws from the same distribution."""
    fixed = torch.Generator().manual_seed(dimension)
    spectrum = torch.arange(1, INTRINSIC_DIMENSION + 1) ** -0.5
    axes = (
        torch.randn(INTRINSIC_DIMENSION, dimension, generator=fixed) * (spectrum / spectrum.norm())[:, None]
    )
    centres = torch.randn(CLUSTERS, INTRINSIC_DIMENSION, generator=fixed)
    offset = torch.randn(dimension, generator=fixed)
    offset[:: max(8, dimension // 4)] = 40  # As in transformers, a few coordinates hold most of it.

    random = torch.Generator(device).manual_seed(seed)
    # Squaring makes some clusters far more common than others, as tokens are.
    clusters = (torch.rand(rows, generator=random, device=device).square() * CLUSTERS).long()
    points = centres.to(device)[clusters]
    points += 0.5 * torch.randn(points.shape, generator=random, device=device)
    keys = torch.randn(rows, dimension, generator=random, device=device)
    return keys.addmm_(points, axes.to(device), beta=NOISE).add_(offset.to(device)).half()


def write_store(location: Path, rows: int, dimension: int, device: torch.device) -> Store:
    """A store of generated keys in an empty folder. Their seeds are positive, which leaves 0 for queries."""
    folder, batch_rows = Folder(location), max(1, BATCH_BYTES // row_bytes(dimension))
    starts, per_shard = range(0, rows, batch_rows), SHARD_BYTES // BATCH_BYTES
    with ShardWriter(folder, dimension) as writer:
        for number, first in enumerate(range(0, len(starts), per_shard)):
            writer.begin(shard_name(0, number))
            for start in starts[first : first + per_shard]:
                keys = generate(min(batch_rows, rows - start), dimension, 1 + start, device).cpu().numpy()
                writer.write(lambda keys=keys: (keys, np.zeros(len(keys), np.int32)))
            writer.end()
    settings = Settings(
        model="generated",
        fingerprint=Fingerprint("", {}),
        layer="none",
        dimension=dimension,
        dtype="float32",
        windowing=Windowing(1, 1),
    )
    records.save(folder, SETTINGS, settings)
    records.save(folder, MANIFEST, Manifest(rows, writer.shards))
    return Store(location)
