"""build-datastore beside the usual recipe, and beside its limits: the model alone and the disk alone."""

import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import tyro

from datastore import BuildOptions, InspectOptions, Store, build_datastore, inspect_store
from datastore.config import LoadOptions, Precision
from datastore.corpus.config import CorpusOptions
from datastore.hardware import linear
from datastore.hook import decoder_blocks
from datastore.keys import KeyExtractor
from datastore.manifest import shard_name
from datastore.model import load_model
from datastore.shard import BATCH_BYTES, SHARD_BYTES, ShardWriter, row_bytes
from datastore.storage import Folder
from datastore.text import StoredText
from scripts.benchmarks.usual import DEVICE, DTYPES, ON_GPU, UsualModel, now


@dataclass(frozen=True, kw_only=True)
class Options(CorpusOptions):
    corpus: tyro.conf.Positional[str]
    model: str = "distilbert/distilgpt2"
    dtypes: tuple[Precision, ...] = DTYPES
    """The usual recipe runs bfloat16 under autocast."""
    batch_sizes: tuple[int, ...] = (1, 2, 4)
    """Of the usual recipe. Its best one counts."""
    seconds: float = 4
    """For each of those."""
    limits: bool = False
    """Also time the model alone, the disk alone and a bare matrix product."""
    scratch: Path | None = None
    """A folder on the disk to measure."""


def usual_rates(options: Options, scratch: Path) -> dict[str, float]:
    usual = UsualModel(options.model, options.corpus, options)

    def rate(size: int, dtype: str) -> float:
        with pa.OSFile(str(scratch / "usual.arrow"), "wb") as file:

            def save(keys: torch.Tensor, values: torch.Tensor, *_: object) -> None:
                rows = [key for key in keys.half().cpu().numpy()]  # noqa: C416 (one conversion per row)
                columns = [pa.array(rows, pa.list_(pa.float16(), keys.shape[1])), pa.array(values.tolist())]
                file.write(pa.record_batch(columns, ["keys", "vals"]).serialize())

            return usual.rate(size, dtype, options.seconds, save)

    return {dtype: max(rate(size, dtype) for size in options.batch_sizes) for dtype in options.dtypes}


def model_alone(store: Store, dtype: Precision, seconds: float) -> dict[str, float]:
    model = load_model(store.settings.model, LoadOptions(dtype=dtype), DEVICE).model
    extractor = KeyExtractor(model, store.settings.layer, store.settings.windowing)
    _, span = StoredText(store).span(store.rows // 2, 4 * extractor.batch_tokens)
    extractor.keys(span)
    rows, began = 0, now()
    while now() - began < seconds:
        rows += len(extractor.keys(span))
    rate = rows / (now() - began)
    # Two operations for each weight up to the hook, for each token read. Attention is not counted.
    weights = sum(map(torch.numel, decoder_blocks(model).parameters()))
    weights -= sum(map(torch.numel, model.get_submodule(store.settings.layer).parameters()))
    windowing = store.settings.windowing
    return {"model_alone": rate, "flop_per_row": 2 * weights * windowing.context / windowing.stride}


def disk_alone(folder: Path, dimension: int, shards: int = 4) -> float:
    rows = BATCH_BYTES // row_bytes(dimension)
    batch = (
        np.random.default_rng(0).normal(size=(rows, dimension)).astype(np.float16),
        np.zeros(rows, np.int32),
    )
    began = now()
    with ShardWriter(Folder(folder), dimension) as writer:
        for number in range(shards):
            writer.begin(shard_name(0, number))
            for _ in range(SHARD_BYTES // BATCH_BYTES):
                writer.write(lambda: batch)
            writer.end()
    return sum(shard.rows for shard in writer.shards) / (now() - began)


def matrix_rate(dtype: str) -> float:
    size = 8192 if DEVICE.type == "cuda" else 2048
    matrix = torch.randn(size, size, device=DEVICE, dtype=getattr(torch, dtype))
    linear(matrix, matrix)
    began = now()
    for _ in range(10):
        linear(matrix, matrix)
    return 20 * size**3 / (now() - began)


@contextmanager
def gpu_samples() -> Iterator[list[tuple[float, float]]]:
    """Gains (time, the share of the last moment in which a kernel ran) until the block ends."""
    samples: list[tuple[float, float]] = []
    if not ON_GPU:
        yield samples
        return
    gpu = f"--id=GPU-{torch.cuda.get_device_properties(DEVICE).uuid}"
    command = [
        "nvidia-smi",
        gpu,
        "--query-gpu=utilization.gpu",
        "--format=csv,noheader,nounits",
        "--loop-ms=100",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as monitor, ThreadPoolExecutor(1) as pool:
        pool.submit(samples.extend, ((time.perf_counter(), int(line) / 100) for line in monitor.stdout))
        try:
            yield samples
        finally:
            monitor.terminate()


def run(options: Options) -> dict[str, Any]:
    reading = {field.name: getattr(options, field.name) for field in fields(CorpusOptions)}
    figures: dict[str, Any] = {}
    with tempfile.TemporaryDirectory(dir=options.scratch) as name:
        # First, because loading our model also tunes the process's allocator.
        for dtype, usual in usual_rates(options, Path(name)).items():
            out = Path(name, dtype)
            build = BuildOptions(
                corpus=options.corpus, model=options.model, out=out, dtype=dtype, workers=1, **reading
            )
            with gpu_samples() as samples:
                built, ended = build_datastore(build), now()
            row = figures[dtype] = {"rows": built.rows, "usual": usual, "ours": built.rows_per_second}
            row["speedup"] = built.rows_per_second / usual
            if options.limits:
                row |= model_alone(Store(out), dtype, options.seconds)
                row["disk_alone"] = disk_alone(Path(name, f"disk-{dtype}"), built.dimension)
                tokenising = inspect_store(InspectOptions(store=out)).seconds["tokenise"]
                row["keys_to_disk"] = built.rows / (built.seconds - tokenising)
                if busy := [share for at, share in samples if at > ended - built.seconds + tokenising]:
                    row["gpu_busy"] = statistics.mean(busy)
                row["matrix_rate"] = matrix_rate(dtype)
                row["share_of_limit"] = row["keys_to_disk"] / min(row["model_alone"], row["disk_alone"])
                row["share_of_matrix_rate"] = row["keys_to_disk"] * row["flop_per_row"] / row["matrix_rate"]
    return figures


if __name__ == "__main__":
    print(json.dumps(run(tyro.cli(Options))))
