"""Keys that make search hard, and the float64 answers. Other processes import this too."""

import numpy as np
import pytest
import torch

from datastore.reader import Store
from tests.stores import write_store

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
ORDERS = ["random", "ever nearer", "ever further", "identical", "few distinct"]


def table_of(folder, keys):
    return Store(
        write_store(folder / "store", keys, np.zeros(len(keys)), shard_rows=max(700, len(keys) // 3))
    )


def all_distances(queries, keys, metric):
    queries, keys = np.asarray(queries, np.float64), np.asarray(keys, np.float64)
    if metric == "ip":
        return -queries @ keys.T
    return np.stack([((keys - query) ** 2).sum(axis=1) for query in queries])


def recall(ids, wanted):
    return np.mean([np.isin(row, true).mean() for row, true in zip(ids, wanted, strict=True)])


def whole_numbers(order, rows, queries, dimension, seed=0):
    """Keys and queries whose products need no rounding. `order` is by distance from the first query."""
    random = np.random.default_rng(seed)
    keys, queries = (random.integers(-8, 9, (count, dimension)) for count in (rows, queries))
    by_distance = keys[np.argsort(all_distances(queries[:1], keys, "l2")[0])]
    arranged = {
        "random": keys,
        "ever nearer": by_distance[::-1],
        "ever further": by_distance,
        "identical": keys[np.zeros(rows, int)],
        "few distinct": keys[random.integers(0, min(rows, 3), rows)],
    }
    return arranged[order].astype(np.float16), queries.astype(np.float32)


def scan(name, keys, queries, metric, k, device, block_rows):
    """Distances and ids from one of the scans, around a centre that keeps whole numbers whole."""
    from index.engines import scans
    from index.engines.scoring import Scoring
    from index.engines.shortlist import Shortlist, ids_of, scores_of

    scoring = Scoring(torch.ones(keys.shape[1], device=device), metric, torch.float16)
    probes = scoring.probes(torch.from_numpy(queries).to(device))
    shortlist = Shortlist(len(queries), k, torch.device(device))
    for block in scoring.block(0, torch.from_numpy(keys).to(device)).split(block_rows):
        getattr(scans, name)(shortlist, probes, block, 200 * len(queries))
    best = shortlist.best()
    return scoring.distances(scores_of(best), probes).cpu().numpy(), ids_of(best).cpu().numpy()


def assert_exact(found, keys, queries, metric, k):
    """Of equal distances, the lower id must come first."""
    distances = all_distances(queries, keys, metric)
    wanted = np.argsort(distances, kind="stable")[:, :k]
    np.testing.assert_array_equal(found[1], wanted)
    np.testing.assert_array_equal(found[0], np.take_along_axis(distances, wanted, axis=1))


def trusted_scan_name(device, dimension):
    from index.engines.scans import trusted_scan

    return trusted_scan(torch.device(device), dimension).__name__


def search_pages(serialised, queries, device):
    """The way of multiplying that passes its check, and the distances and ids of every row by that way."""
    import faiss

    from index.engines import products
    from index.engines.ivf import TorchIVF

    products.GROUP_SIZES["cpu"] = products.GROUP_SIZES["cuda"]
    index = faiss.deserialize_index(serialised)
    engine = TorchIVF(index, torch.device(device), torch.float16)
    engine._products = products.trusted_products(engine._pages)
    found = engine.search(torch.from_numpy(queries), index.ntotal, index.nlist)
    return engine._products.__name__, *(part.cpu().numpy() for part in found)


def compile_for_h100(kernel, types, aligned, constants, launch):
    """The PTX and the bytes of shared memory, specialised as a launch would."""
    import triton
    from triton.backends.compiler import GPUTarget

    signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
    hints = {(position,): [["tt.divisibility", 16]] for position in aligned}
    source = triton.compiler.ASTSource(kernel, signature, constants, hints)
    compiled = triton.compile(source, GPUTarget("cuda", 90, 32), launch)
    return compiled.asm["ptx"], compiled.metadata.shared


def exact_kernel():
    from index.engines.kernel import LAUNCH, TILE, filter_products

    types = ["*fp16", "*fp32", "*fp16", "*fp32", "*fp32", "*i32", "*i64", "i32", "i32", "i64", "i32"]
    return filter_products, types, (0, 2, 4, 5, 6), TILE | {"WIDTH": 768}, LAUNCH


def page_kernel():
    from index.engines.page_kernel import DEPTH, LAUNCH, MOST_ROWS, decode_and_multiply

    types = ["*bf16", "*fp32", *["*i64"] * 5, "*u8", "*bf16", "*fp32", "*fp32"]
    sizes = {"PAGE": 256, "BYTES": 64, "WORD": 8, "GROUP": 128, "ROWS": MOST_ROWS, "STEP": DEPTH // 8}
    return decode_and_multiply, types, range(len(types)), sizes, LAUNCH
