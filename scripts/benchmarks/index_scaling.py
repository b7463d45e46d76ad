"""build-index's time and peak memory as a store of synthetic keys grows."""

import json
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import tyro

from datastore.hardware import linear
from datastore.shard import record_batch, schema
from index.build import make_index
from index.config import IndexOptions

BATCH_ROWS = 50_000
CLUSTERS = 20_000
LATENT_WIDTH = 24


@dataclass(frozen=True)
class Options:
    rows: tuple[int, ...] = (2_000_000, 20_000_000)
    dimension: int = 256
    scratch: Path | None = None
    """Where the keys go while they are indexed. Default: the temporary folder."""


def write_keys(file: Path, rows: int, dimension: int) -> None:
    """An Arrow stream of clustered keys with few intrinsic dimensions, as a model's have."""
    torch.manual_seed(0)
    centres, basis = 2 * torch.randn(CLUSTERS, LATENT_WIDTH), torch.randn(dimension, LATENT_WIDTH)
    with pa.OSFile(str(file), "wb") as sink, pa.ipc.new_stream(sink, schema(dimension)) as stream:
        for start in range(0, rows, BATCH_ROWS):
            clusters = torch.randint(CLUSTERS, (min(BATCH_ROWS, rows - start),))
            keys = linear(centres[clusters] + torch.randn(len(clusters), LATENT_WIDTH), basis)
            stream.write_batch(record_batch(keys.half().numpy(), clusters.numpy().astype(np.int32)))


def measure(file: Path) -> dict[str, Any]:
    """Runs in a process of its own, so that the peak is this build's."""
    began = time.perf_counter()
    built = make_index(IndexOptions(store=file, workers=1))
    return {
        "rows": built.rows,
        "factory": built.factory,
        "recall": built.recall,
        "seconds": built.seconds,
        "seconds_with_measuring": time.perf_counter() - began,
        "microseconds_per_row": 1e6 * built.seconds / built.rows,
        "key_bytes": file.stat().st_size,
        "index_bytes": built.bytes,
        "peak_bytes": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
    }


def run(options: Options) -> dict[str, Any]:
    builds = []
    for rows in options.rows:
        with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
            file = Path(folder, "keys.arrow")
            write_keys(file, rows, options.dimension)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                builds.append(process.submit(measure, file).result())
    growth = builds[-1]["microseconds_per_row"] / builds[0]["microseconds_per_row"]
    return {"dimension": options.dimension, "builds": builds, "time_per_row_growth": growth}


if __name__ == "__main__":
    print(json.dumps(run(tyro.cli(Options)), indent=2))
