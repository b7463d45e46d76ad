import shutil
from concurrent.futures import ThreadPoolExecutor

import faiss
import numpy as np
import pytest
import torch

from datastore.errors import UserError
from index import search
from index.build import make_index
from index.config import IndexOptions, SearchOptions
from index.search import Searcher
from tests.index.keysets import clustered, overlap, true_distances
from tests.stores import write_store

KEYS = clustered(12_000)
VALUES = np.random.default_rng(0).integers(1, 150_000, len(KEYS))
QUERIES = np.float32(clustered(100, seed=1))
INDEXES = {
    "default": {},
    "ip": {"metric": "ip"},
    "direct": {"factory": "PCAR32,IVF64,PQ32x4fs"},
    "flat": {"factory": "Flat"},
    "plain": {"factory": "IVF32,SQ8"},
}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Twelve shards, and an index of each kind."""
    location = write_store(tmp_path_factory.mktemp("store"), KEYS, VALUES)
    for name, options in INDEXES.items():
        make_index(IndexOptions(store=location, name=name, workers=1, **options))
    return location


def searcher(store, **options):
    return Searcher(store, SearchOptions(**options), torch.device("cpu"))


@pytest.mark.parametrize("mode", [{}, {"rescore": True}, {"exact": True}])
@pytest.mark.parametrize("name", INDEXES)
def test_neighbours_are_near_sorted_and_carry_their_values(store, name, mode):
    metric = INDEXES[name].get("metric", "l2")

    distances, ids, values = searcher(store, index=name, **mode).search(QUERIES, 50)

    assert [column.dtype for column in (distances, ids, values)] == [torch.float32, torch.int64, torch.int64]
    assert overlap(ids, QUERIES, KEYS, 10, metric) > 0.9
    assert (distances.diff() >= 0).all() and np.array_equal(values, VALUES[ids])
    true = np.take_along_axis(true_distances(QUERIES, KEYS, metric), ids.numpy(), 1)
    if mode or name == "flat":
        assert distances.numpy() == pytest.approx(true, rel=1e-4, abs=0.02)
    else:
        assert np.abs(distances.numpy() - true).mean() < 0.15 * np.abs(true).mean()


def test_the_answers_are_those_of_the_faiss_file(store):
    path = make_index(IndexOptions(store=store, workers=1)).path
    assert np.array_equal(
        searcher(store).search(QUERIES).ids, faiss.read_index(path).search(QUERIES, 1024)[1]
    )


def test_each_key_of_twelve_shards_retrieves_its_own_token(store):
    found = searcher(store, rescore=True, k=8).search(KEYS[500::1000])
    assert found.values[:, 0].tolist() == VALUES[500::1000].tolist()


def test_the_description_names_the_mode_and_settings(store):
    built = make_index(IndexOptions(store=store, workers=1))
    saved = {"metric": "l2", "factory": built.factory, "nprobe": built.nprobe, "recall": built.recall}

    assert searcher(store).describe() == saved | {"mode": "index"}
    assert searcher(store, rescore=True).describe() == saved | {"mode": "rescored"}
    assert searcher(store, nprobe=1).describe() == saved | {"mode": "index", "nprobe": 1, "recall": None}
    assert searcher(store, exact=True, index="ip").describe() == dict.fromkeys(saved) | {
        "mode": "exact",
        "metric": "ip",
    }


@pytest.mark.parametrize("options", [{}, {"rescore": True}, {"index_memory": "50K"}])
@pytest.mark.parametrize("name", ["default", "ip", "plain"])
@pytest.mark.parametrize("k", [20, 20_000])
def test_missing_neighbours_never_carry_weight(tmp_path, store, name, options, k):
    if k == 20:  # where FastScan gives missing neighbours ordinary distances
        store = write_store(tmp_path, KEYS[:300], VALUES[:300])
        recipe = {"factory": "PCAR16,IVF64,PQ8x4fsr"} | INDEXES[name]
        make_index(IndexOptions(store=store, name=name, workers=1, **recipe))

    distances, ids, values = searcher(store, index=name, nprobe=1, **options).search(QUERIES[:10], k)

    missing = ids == -1
    assert ids.shape == (10, min(k, len(KEYS))) and missing.any() and not missing.all()
    assert distances.isposinf().equal(missing) and (values == 0).equal(missing)
    assert (missing.int().diff() >= 0).all()


@pytest.mark.parametrize("name", INDEXES)
@pytest.mark.parametrize(("memory", "k"), [("20K", 10), ("200K", 300)])
def test_an_index_larger_than_memory_gives_the_same_answers(store, name, memory, k):
    expected = searcher(store, index=name).search(QUERIES, k)

    found = searcher(store, index=name, index_memory=memory).search(QUERIES, k)

    assert found.distances.equal(expected.distances)
    inside = expected.distances < expected.distances[:, -1:]  # rows that tie for last place may differ
    assert (found.ids * inside).sort().values.equal((expected.ids * inside).sort().values)


@pytest.mark.parametrize("options", [{}, {"index_memory": "100K"}, {"exact": True}, {"rescore": True}])
def test_threads_share_a_searcher(store, options):
    shared = searcher(store, k=30, **options)
    batches = np.split(QUERIES, 20)
    expected = [shared.search(batch).ids for batch in batches]

    with ThreadPoolExecutor(4) as pool:
        found = [neighbours.ids for neighbours in pool.map(shared.search, batches)]

    assert torch.cat(found).equal(torch.cat(expected))


def test_queries_of_any_type_and_layout(store):
    whole = torch.tensor(QUERIES).round()
    read_only = whole.numpy().copy()
    read_only.flags.writeable = False
    forms = [read_only, np.asfortranarray(whole.double()), whole.bfloat16(), whole.clone().requires_grad_()]
    found = searcher(store, k=5)

    for queries in forms:
        assert found.search(queries).ids.equal(found.search(whole).ids)
    assert found.search(whole[:0]).ids.shape == (0, 5)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("options", [{}, {"nprobe": 16}, {"index": "plain"}, {"nprobe": 16, "rescore": True}])
def test_cuda_queries_get_cuda_answers(store, device, options):
    found = Searcher(store, SearchOptions(k=50, **options), torch.device(device)).search(
        torch.tensor(QUERIES).cuda()
    )

    assert all(column.is_cuda for column in found)
    assert overlap(found.ids.cpu(), QUERIES, KEYS, 10) > 0.9


def test_exact_search_is_chosen_where_it_is_quicker_unless_the_index_is_asked_for(store, monkeypatch):
    identity = searcher(store).identity
    monkeypatch.setattr(search, "exact_is_quicker", lambda *arguments: True)

    modes = [
        searcher(store, **options).describe()["mode"] for options in ({}, {"nprobe": 4}, {"index": "ip"})
    ]

    assert modes == ["exact", "index", "index"] and searcher(store).identity == identity


@pytest.mark.parametrize("queries", [QUERIES[0], QUERIES[:, :5], QUERIES * np.nan, QUERIES * np.inf])
def test_bad_queries(store, queries):
    with pytest.raises(UserError, match="shape|NaN or infinity"):
        searcher(store).search(queries)


def test_a_copied_store_gives_the_same_neighbours(store, tmp_path):
    original, copy = searcher(store), searcher(shutil.copytree(store, tmp_path / "copy"))

    assert copy.search(QUERIES).ids.equal(original.search(QUERIES).ids)
    assert copy.identity == original.identity != searcher(store, index="flat").identity


def test_a_missing_or_unsuitable_index_gets_a_remedy(store):
    with pytest.raises(
        UserError, match=r"no index named 'small'. Run `build-index \S+ --name=small`, or pass --exact"
    ):
        searcher(store, index="small")
    with pytest.raises(UserError, match="built for --metric l2, not ip"):
        searcher(store, metric="ip")


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: bytes(len(data))])
def test_a_damaged_file_gets_a_remedy(store, tmp_path, damage):
    copy = shutil.copytree(store, tmp_path / "copy")
    (file,) = copy.glob("indexes/default/*.faiss")
    file.write_bytes(damage(file.read_bytes()))

    for memory in (None, "10K"):
        with pytest.raises(UserError, match="build-index"):
            searcher(copy, index_memory=memory)


def test_exact_search_needs_no_index_and_follows_appends(tmp_path):
    store = write_store(tmp_path, KEYS[:5], VALUES[:5])
    before = searcher(store, exact=True)
    write_store(store, KEYS[5:9], VALUES[5:9])
    after = searcher(store, exact=True)

    assert np.array_equal(after.search(QUERIES).ids, true_distances(QUERIES, KEYS[:9]).argsort(1))
    assert before.identity != after.identity
