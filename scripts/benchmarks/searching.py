"""Exact search beside chunked matmul and topk, and IVF search in torch beside FAISS, on generated keys."""

import json
import statistics
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import faiss
import torch
import tyro
from torch import Tensor

from datastore.hardware import linear
from datastore.reader import Store
from index.build import make_index
from index.config import IndexOptions
from index.engines.exact import ExactSearch
from index.engines.ivf import TorchIVF
from index.engines.scans import trusted_scan
from index.engines.streaming import stream
from scripts.benchmarks import synthetic
from scripts.benchmarks.usual import DEVICE, ON_GPU, now

CHUNK_QUERIES, CHUNK_KEYS = (4096, 131_072) if ON_GPU else (1024, 16_384)
MATMUL_KEYS = CHUNK_KEYS if ON_GPU else 4096  # On a CPU, larger products spend their time on page faults.
RECALL_QUERIES = 256 if ON_GPU else 64


@dataclass(frozen=True)
class Options:
    rows: int = 20_000_000 if ON_GPU else 300_000
    dimension: int = 768
    queries: int = 16_384 if ON_GPU else 1024
    k: int = 1024
    baseline_rows: int = 2_097_152 if ON_GPU else 65_536
    """The matmul baselines are timed on this many keys, and scaled to all of them."""
    repeats: int = 3
    """Each time is the median of this many runs."""
    scratch: Path | None = None
    """Where the store is written, and removed afterwards. Default: the system's temporary folder."""


def median_seconds(work: Callable[[], Any], repeats: int) -> float:
    """On a GPU, after one run that warms it up."""
    times = []
    for _ in range(repeats + ON_GPU):
        began = now()
        work()
        times.append(now() - began)
    return statistics.median(times[-repeats:])


def matmul_and_topk(queries: Tensor, chunks: Iterable[tuple[Tensor, Tensor]], k: int) -> Tensor:
    """The usual way: (n, k) ids, from chunks of (m, d) keys and their (m,) squared lengths."""
    best, ids, start = queries[:, :0], queries[:, :0].long(), 0
    for keys, lengths in chunks:
        found = torch.addmm(lengths, queries, keys.T, alpha=-2).topk(min(k, len(keys)), 1, False, False)
        best, ids = torch.cat([best, found.values], dim=1), torch.cat([ids, found.indices + start], dim=1)
        best, places = best.topk(min(k, best.shape[1]), largest=False, sorted=False)
        ids, start = ids.gather(1, places), start + len(keys)
    return ids


def true_neighbours(store: Store, queries: Tensor, k: int) -> Tensor:
    """In float32 and centred, so that the keys' offset costs no precision."""
    centre = queries.mean(dim=0)
    centred = (keys - centre for _, keys in stream(store, range(store.rows), CHUNK_KEYS, DEVICE))
    return matmul_and_topk(queries - centre, ((keys, keys.square().sum(dim=1)) for keys in centred), k)


def recall(ids: Tensor, truth: Tensor) -> float:
    return statistics.mean(
        float(torch.isin(true, row).float().mean()) for true, row in zip(truth, ids.to(DEVICE), strict=False)
    )


def exact_baselines(store: Store, queries: Tensor, options: Options) -> dict[str, Any]:
    # Few CPUs multiply float16 natively, so there float32 is the quicker baseline.
    dtype, rows = torch.float16 if ON_GPU else torch.float32, min(options.baseline_rows, store.rows)
    keys = [keys.to(dtype) for _, keys in stream(store, range(rows), CHUNK_KEYS, DEVICE)]
    chunks = [(part, part.square().sum(dim=1)) for part in keys]
    batches = queries.to(dtype).split(CHUNK_QUERIES)

    def multiply() -> None:
        for batch in batches:
            for part in keys:
                for tile in part.split(MATMUL_KEYS):
                    linear(batch, tile)

    def rate(work: Callable[[], Any]) -> float:
        return len(queries) / median_seconds(work, options.repeats) * rows / store.rows

    return {
        "baseline_dtype": str(dtype).removeprefix("torch."),
        "baselines_scaled_from_rows": rows,
        "baseline_queries_per_second": rate(lambda: [matmul_and_topk(b, chunks, options.k) for b in batches]),
        "matmul_queries_per_second": rate(multiply),
    }


def exact_figures(store: Store, queries: Tensor, truth: Tensor, options: Options) -> dict[str, Any]:
    figures = exact_baselines(store, queries, options)
    engine = ExactSearch(store, "l2", DEVICE)
    engine.search(queries[:1], options.k)  # Loads the keys.
    found: list[Tensor] = []
    rate = len(queries) / median_seconds(
        lambda: found.append(engine.search(queries, options.k)[1][: len(truth)].clone()), options.repeats
    )
    return figures | {
        "scan": trusted_scan(DEVICE, store.dimension).__name__ if ON_GPU else "torch_scan",
        "queries_per_second": rate,
        "speedup": rate / figures["baseline_queries_per_second"],
        "share_of_matmul_rate": rate / figures["matmul_queries_per_second"],
        "recall": recall(found[-1], truth),
        "one_query_seconds": median_seconds(lambda: engine.search(queries[:1], options.k), options.repeats),
    }


def ivf_figures(store: Store, queries: Tensor, truth: Tensor, options: Options) -> dict[str, Any]:
    built = make_index(IndexOptions(store=store.folder.root, workers=1))
    index, on_host = faiss.read_index(built.path), queries.cpu().numpy()
    if built.nprobe is None:
        return {"factory": built.factory}  # A store this small gets a flat index.
    engine = TorchIVF(index, DEVICE)
    searches = {
        "": lambda count: engine.search(queries[:count], options.k, built.nprobe)[1],
        "baseline_": lambda count: torch.from_numpy(index.search(on_host[:count], options.k)[1]),
    }
    figures = {"factory": built.factory, "nprobe": built.nprobe, "faiss_threads": faiss.omp_get_max_threads()}
    figures["products"] = engine._products.__name__
    for prefix, search in searches.items():
        figures[f"{prefix}recall"] = recall(search(len(truth)), truth)
        seconds = median_seconds(lambda search=search: search(len(queries)), options.repeats)
        figures[f"{prefix}queries_per_second"] = len(queries) / seconds
        figures[f"{prefix}one_query_seconds"] = median_seconds(
            lambda search=search: search(1), options.repeats
        )
    return figures | {"speedup": figures["queries_per_second"] / figures["baseline_queries_per_second"]}


def questions(store: Store, options: Options) -> tuple[Tensor, Tensor]:
    """Queries, and the true neighbours of the first few."""
    queries = synthetic.generate(options.queries, options.dimension, 0, DEVICE).float()
    return queries, true_neighbours(store, queries[:RECALL_QUERIES], options.k)


def run(options: Options) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        store = synthetic.write_store(Path(scratch), options.rows, options.dimension, DEVICE)
        asked = (store, *questions(store, options), options)
        return {"exact": exact_figures(*asked), "ivf": ivf_figures(*asked)}


if __name__ == "__main__":
    print(json.dumps(run(tyro.cli(Options)), indent=2))
