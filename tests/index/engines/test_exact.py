import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from datastore.errors import UserError
from index.engines.choice import exact_is_quicker
from index.engines.exact import ExactSearch, Limits
from index.engines.shortlist import MAX_ROWS, MISSING, ids_of, pack, scores_of
from scripts.benchmarks.synthetic import generate
from tests.index.engines import cases

CPU = torch.device("cpu")
CRAMPED = Limits(
    resident_bytes=50_000, block_bytes=30_000, shortlist_bytes=100_000, tile_queries=7, tile_scores=900
)
LIMITS = {
    "default": None,
    "cramped": CRAMPED,
    "streamed": dataclasses.replace(CRAMPED, resident_bytes=0),
    "float16": dataclasses.replace(CRAMPED, dtype=torch.float16),
}


def search(table, metric, device, limits, queries, k):
    distances, ids = ExactSearch(table, metric, torch.device(device), limits).search(queries, k)
    assert (distances.dtype, ids.dtype, ids.device.type) == (torch.float32, torch.int64, device)
    return distances.cpu().numpy(), ids.cpu().numpy()


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    keys, queries = generate(2000, 32, 0, CPU).numpy(), generate(40, 32, 1, CPU).float()
    return cases.table_of(tmp_path_factory.mktemp("small"), keys), keys, queries


@pytest.mark.parametrize("device", cases.DEVICES)
@pytest.mark.parametrize("limits", LIMITS)
@pytest.mark.parametrize("metric", ["l2", "ip"])
@pytest.mark.parametrize("k", [1, 30, 5000])
def test_neighbours_are_those_of_float64(small, metric, k, limits, device):
    table, keys, queries = small
    true = cases.all_distances(queries, keys, metric)

    distances, ids = search(table, metric, device, LIMITS[limits], queries, k)

    tolerance = {"rtol": 1e-6, "atol": 0.05 if limits == "float16" or device == "cuda" else 1e-3}
    np.testing.assert_allclose(distances, np.sort(true)[:, :k], **tolerance)
    np.testing.assert_allclose(distances, np.take_along_axis(true, ids, axis=1), **tolerance)
    assert (np.diff(distances) >= 0).all() and (np.diff(np.sort(ids)) > 0).all()


@given(
    order=st.sampled_from(cases.ORDERS),
    metric=st.sampled_from(["l2", "ip"]),
    rows=st.integers(1, 2000),
    k=st.integers(1, 300),
    block_rows=st.integers(50, 2000),
    seed=st.integers(0, 99),
)
def test_the_filter_loses_nothing_in_any_order(order, metric, rows, k, block_rows, seed):
    keys, queries = cases.whole_numbers(order, rows, 5, 6, seed)

    found = cases.scan("torch_scan", keys, queries, metric, min(k, rows), "cpu", block_rows)

    cases.assert_exact(found, keys, queries, metric, k)


@pytest.mark.parametrize("order", cases.ORDERS)
def test_the_selection_used_on_gpus_loses_nothing_either(monkeypatch, order):
    keys, queries = cases.whole_numbers(order, 2000, 5, 6)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)

    found = cases.scan("torch_scan", keys, queries, "l2", 7, "cpu", 900)

    cases.assert_exact(found, keys, queries, "l2", 7)


@given(st.lists(st.tuples(st.floats(width=32, allow_nan=False), st.integers(0, MAX_ROWS - 1)), min_size=1))
def test_candidates_sort_by_score_and_then_id(pairs):
    pairs = [(score + 0.0, id) for score, id in pairs]
    scores, ids = map(torch.tensor, zip(*pairs, strict=True))

    ordered = pack(scores, ids).sort().values

    assert list(zip(scores_of(ordered).tolist(), ids_of(ordered).tolist(), strict=True)) == sorted(pairs)
    assert ordered[-1] < MISSING


@pytest.mark.parametrize("device", cases.DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1, 500), (300, 0), (1e-3, 0)])
def test_offset_and_scale_cost_no_recall(tmp_path, scale, offset, dtype, device):
    keys = (generate(10_000, 64, 0, CPU).float() * scale + offset).half().numpy()
    queries = generate(50, 64, 1, CPU).float() * scale + offset + 0.01 * scale
    true = cases.all_distances(queries, keys, "l2")
    limits = Limits(dtype, tile_scores=100_000)

    distances, ids = search(cases.table_of(tmp_path, keys), "l2", device, limits, queries, 512)

    assert cases.recall(ids, np.argsort(true)[:, :512]) >= 0.999
    np.testing.assert_allclose(distances, np.sort(true)[:, :512], rtol=2e-5 if dtype.itemsize == 4 else 3e-3)


@pytest.mark.parametrize("device", cases.DEVICES)
def test_differences_beyond_the_range_of_float16_do_not_overflow(tmp_path, device):
    keys = np.float16([[65000, 0]] * 20 + [[-65000, 0], [-65000, 30000]])
    queries = torch.tensor([[-1e6, 1e6], [-65000, 100]])

    distances, ids = search(cases.table_of(tmp_path, keys), "l2", device, LIMITS["float16"], queries, 2)

    assert ids.tolist() == [[21, 20], [20, 21]]
    np.testing.assert_allclose(distances[:, 1], np.sort(cases.all_distances(queries, keys, "l2"))[:, 1], 2e-3)


@pytest.mark.parametrize("device", cases.DEVICES)
@pytest.mark.parametrize("limits", LIMITS)
def test_a_key_is_its_own_nearest_and_never_at_a_negative_distance(small, limits, device):
    table, keys, _ = small

    distances, ids = search(table, "l2", device, LIMITS[limits], torch.from_numpy(keys[::10]), 1)

    assert ids.ravel().tolist() == list(range(0, len(keys), 10))
    assert 0 <= distances.min() <= distances.max() < 1e-2


@pytest.mark.parametrize("device", cases.DEVICES)
def test_threads_autocast_and_gradients_change_no_answer(small, device):
    table, _, queries = small
    shared = ExactSearch(table, "l2", torch.device(device), LIMITS["float16"])

    def answer(query):
        with torch.autocast(device):
            return shared.search(query.clone().requires_grad_(), 5)[0].cpu().numpy()

    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(answer, queries.split(5)))

    for found, part in zip(answers, queries.split(5), strict=True):
        np.testing.assert_array_equal(found, search(table, "l2", device, LIMITS["float16"], part, 5)[0])


def test_keys_are_read_at_the_first_search_and_then_kept(tmp_path):
    table = cases.table_of(tmp_path, np.eye(4))
    shard = next(tmp_path.glob("store/shards/*.arrow"))
    hidden = shard.rename(tmp_path / "hidden")
    engine = ExactSearch(table, "l2", CPU)
    assert engine.search(torch.empty(0, 4), 9)[1].shape == (0, 4)

    hidden.rename(shard)
    engine.search(torch.eye(4), 1)
    shard.unlink()

    assert engine.search(torch.eye(4), 1)[1].ravel().tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("key", "queries", "k", "cause"),
    [
        (0, torch.zeros(1, 3), 1, "width 2"),
        (0, torch.zeros(2), 1, "width 2"),
        (0, torch.zeros(1, 2), 0, "k is 0"),
        (0, torch.full((1, 2), torch.nan), 1, "query holds NaN"),
        (np.inf, torch.zeros(1, 2), 1, "keys that are NaN or infinite"),
    ],
)
def test_bad_input_is_refused(tmp_path, key, queries, k, cause):
    with pytest.raises(UserError, match=cause):
        ExactSearch(cases.table_of(tmp_path, np.array([[1, key]])), "l2", CPU).search(queries, k)


@pytest.mark.parametrize(
    ("rows", "free", "quicker"),
    [(2e6, 75e9, True), (2e6, 8e9, False), (20e6, 140e9, False), (1e6, 3e9, False)],
)
def test_exact_search_is_chosen_for_keys_that_fit_and_multiply_quickly(monkeypatch, rows, free, quicker):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free, free))
    monkeypatch.setattr(torch.cuda, "memory_stats", lambda device: {})

    assert exact_is_quicker(int(rows), 768, torch.device("cuda")) == quicker
    assert not exact_is_quicker(int(rows), 768, CPU)
