"""build-index and its searches beside the usual IVFPQ recipe and exact search, on a store's real keys."""

import json
import math
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import faiss
import numpy as np
import torch
import tyro

from datastore.reader import Table, open_table
from index.build import make_index
from index.config import IndexOptions, SearchOptions
from index.search import Searcher
from scripts.benchmarks.queries import held_out_queries

K = 1024


@dataclass(frozen=True)
class Options:
    store: tyro.conf.Positional[str]
    held_out: tyro.conf.Positional[str]
    """A corpus that is not in the store."""
    max_tokens: int = 10_000
    cache: Path | None = None
    """An .npz file that keeps the held-out queries between runs."""
    batch: int = 1000
    """Queries per search."""
    repeats: int = 3
    """Searches are timed this often, in turns, and the quickest counts."""
    baseline: bool = True
    """Build the usual recipe too."""


def held_out(options: Options) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """(n, d) queries, their (n,) true tokens, and the model's (n,) log-probabilities of those."""
    if options.cache and options.cache.exists():
        with np.load(options.cache) as cached:
            found = cached["queries"], cached["values"], cached["base"]
    else:
        found = held_out_queries(options.store, options.held_out, options.max_tokens)
        if options.cache:
            np.savez(options.cache, queries=found[0], values=found[1], base=found[2])
    queries, values, base = (np.asarray(column)[: options.max_tokens] for column in found)
    return queries, values, base


def train_usual(table: Table) -> Any:
    """8-bit IVFPQ with 64 bytes a row and 32 probes, trained on up to a million keys."""
    lists = 4096 if table.rows >= 1_000_000 else 1024
    index = faiss.index_factory(table.dimension, f"IVF{lists},PQ64np")
    sample = np.random.default_rng(0).permutation(table.rows)[:1_000_000]
    index.train(table.take(sample).astype(np.float32))
    index.nprobe = 32
    return index


def fill_usual(index: Any, table: Table, rows: int) -> Any:
    for start in range(0, rows, 100_000):
        keys = [batch.keys for batch in table.batches(start, min(rows, start + 100_000))]
        index.add(np.concatenate(keys, dtype=np.float32))
    return index


def usual_index(table: Table) -> Any:
    return fill_usual(train_usual(table), table, table.rows)


def best_perplexity(distances: torch.Tensor, hits: torch.Tensor, base: torch.Tensor) -> float:
    """Plain kNN-LM at its best temperature and weight.

    distances: (n, k), +inf where there is no neighbour. hits: (n, k), whether a neighbour has the true token.
    """
    gaps = distances - distances[:, :1]
    weights = torch.linspace(0, 0.99, 199, dtype=torch.float64)[:, None]

    def loss(log_temperature: float) -> float:
        knn = (gaps / -math.exp(log_temperature)).softmax(1).mul_(hits).sum(1).nan_to_num()
        return float(-((1 - weights) * base.double().exp() + weights * knn).log().mean(1).max())

    best = math.log(gaps[:, 1:100][gaps[:, 1:100].isfinite()].mean())
    for step in (1.5, 0.5, 0.17, 0.06):
        best = min((best + step * turn for turn in range(-2, 3)), key=loss)
    return math.exp(loss(best))


def timed(work: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    began = time.perf_counter()
    result = work(*arguments)
    return result, time.perf_counter() - began


def run(options: Options) -> dict[str, Any]:
    table = open_table(options.store)
    queries, values, base = held_out(options)
    batches = np.split(queries, range(options.batch, len(queries), options.batch))

    def perplexity(found: list[tuple[Any, ...]]) -> float:
        distances, ids = (np.concatenate([batch[column] for batch in found]) for column in (0, 1))
        distances[ids < 0] = np.inf
        hits = table.values[ids] == values[:, None]
        return best_perplexity(*map(torch.from_numpy, (distances, hits, base)))

    # Exact search comes first, which also puts the keys in the page cache for both builds.
    exact = perplexity([Searcher(table, SearchOptions(exact=True, metric="l2")).search(queries, K)])
    name = f"benchmark-{uuid.uuid4().hex}"
    try:
        built, command_seconds = timed(make_index, IndexOptions(store=options.store, name=name, workers=1))
        searches = {"ours": faiss.read_index(built.path).search}
        searches["searcher"] = Searcher(table, SearchOptions(index=name)).search
    finally:
        table.indexes.remove(name)
    figures: dict[str, dict[str, Any]] = {"searcher": {}}
    figures["ours"] = {
        "factory": built.factory,
        "nprobe": built.nprobe,
        "recall": built.recall,
        "seconds": built.seconds,
        "seconds_with_measuring": command_seconds,
        "bytes_per_row": built.bytes / table.rows,
    }
    if options.baseline:
        usual, seconds = timed(usual_index, table)
        searches["usual"] = usual.search
        figures["usual"] = {
            "seconds": seconds,
            "bytes_per_row": faiss.serialize_index(usual).size / table.rows,
        }

    for turn in range(options.repeats):
        for label, search in searches.items():
            found, seconds = timed(lambda search=search: [search(batch, K) for batch in batches])
            row = figures[label]
            row["queries_per_second"] = max(row.get("queries_per_second", 0), len(queries) / seconds)
            if turn == 0:
                row["perplexity"] = perplexity(found)

    ours = figures["ours"]
    ratios = {"perplexity_over_exact": ours["perplexity"] / exact}
    if usual := figures.get("usual"):
        ratios["build_speedup"] = usual["seconds"] / ours["seconds"]
        ratios["search_speedup"] = ours["queries_per_second"] / usual["queries_per_second"]
        ratios["perplexity_over_usual"] = ours["perplexity"] / usual["perplexity"]
    sizes = {"rows": table.rows, "queries": len(queries), "threads": faiss.omp_get_max_threads()}
    return sizes | {"base_perplexity": math.exp(-base.mean()), "exact_perplexity": exact} | figures | ratios


if __name__ == "__main__":
    print(json.dumps(run(tyro.cli(Options)), indent=2))
