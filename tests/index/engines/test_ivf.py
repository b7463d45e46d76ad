import functools

import faiss
import numpy as np
import pytest
import torch

from datastore.errors import UserError
from index.codec import train_codec
from index.engines.ivf import TorchIVF
from index.fastscan import add_codes, empty_index
from index.recipe import FAISS_METRICS, Compressed
from scripts.benchmarks.synthetic import generate
from tests.index.engines.cases import DEVICES, all_distances, recall

CPU = torch.device("cpu")
KEYS, QUERIES = (generate(rows, 24, seed, CPU).float() for seed, rows in enumerate([3000, 60]))
PLAIN = ["IVF16,PQ4np", "IVF16,PQ12x4np", "IVF16,PQ3x4np", "RR24,PCA16,IVF200,PQ16x4np"]
FASTSCAN = ["IVF16,PQ12x4fsr", "PCAR16,IVF16,PQ8x4fsr_64", "IVF16,PQ3x4fsr"]


@functools.cache
def built(factory, metric="l2"):
    if factory == "ours":
        codec = train_codec(KEYS.half(), Compressed(16, 16, 8), metric, seed=0)
        index, (lists, codes) = empty_index(codec, metric), codec.encode(KEYS.half())
        add_codes(index, np.bincount(lists, minlength=16), [(lists.numpy(), codes.numpy())], CPU)
        return index
    index = faiss.index_factory(24, factory, FAISS_METRICS[metric])
    index.train(KEYS[:600].numpy())
    index.add(KEYS.numpy())
    return index


def by_faiss(index, k, nprobe, queries=QUERIES):
    faiss.extract_index_ivf(index).nprobe = nprobe
    distances, ids = index.search(queries.numpy(), k)
    return np.where(ids < 0, np.inf, distances if index.metric_type == faiss.METRIC_L2 else -distances), ids


def by_torch(engine, k, nprobe, queries=QUERIES):
    return [part.cpu().numpy() for part in engine.search(queries, k, nprobe)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("metric", ["l2", "ip"])
@pytest.mark.parametrize("factory", PLAIN)
@pytest.mark.parametrize(
    ("k", "nprobe", "budget"), [(1, 1, 1 << 24), (7, 9, 1 << 24), (50, 5, 20_000), (3100, 999, 1 << 20)]
)
def test_distances_are_those_of_faiss(factory, metric, k, nprobe, budget, device):
    index = built(factory, metric)
    engine = TorchIVF(index, torch.device(device), torch.float32)
    engine.budget = budget

    distances, ids = by_torch(engine, k, nprobe)

    wanted, wanted_ids = by_faiss(index, k, nprobe)
    np.testing.assert_allclose(distances, wanted, rtol=1e-5, atol=0.02)
    np.testing.assert_array_equal(ids < 0, wanted_ids < 0)
    # Rows with equal codes tie, so ids are compared through their distances.
    every, every_id = by_faiss(index, len(KEYS), nprobe)
    for row in range(len(QUERIES)):
        distance_of = dict(zip(every_id[row], every[row], strict=True)) | {-1: np.inf}
        np.testing.assert_allclose([distance_of[id] for id in ids[row]], wanted[row], rtol=1e-5, atol=0.02)
        assert len(set(ids[row]) - {-1}) == (ids[row] >= 0).sum()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("metric", ["l2", "ip"])
@pytest.mark.parametrize("factory", ["ours", *FASTSCAN])
def test_fastscan_lists_give_the_rows_and_distances_of_faiss(factory, metric, device):
    index = built(factory, metric)
    ivf = faiss.downcast_index(faiss.extract_index_ivf(index))

    distances, ids = by_torch(TorchIVF(index, torch.device(device), torch.float32), len(KEYS), 4)

    wanted, wanted_ids = by_faiss(index, len(KEYS), 4)
    np.testing.assert_array_equal(np.sort(ids), np.sort(wanted_ids))
    # FastScan rounds its table to eight bits for each slice.
    for row, found in enumerate(ids >= 0):
        ours, theirs = distances[row, found][ids[row, found].argsort()], wanted[row, found]
        tolerance = ivf.M / 255 * np.ptp(theirs)
        np.testing.assert_allclose(ours, theirs[wanted_ids[row, found].argsort()], atol=tolerance)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("metric", ["l2", "ip"])
def test_half_precision_keeps_the_recall_of_faiss(metric, device):
    index = built("ours", metric)
    truth = np.argsort(all_distances(QUERIES, KEYS, metric))[:, :100]

    _, ids = by_torch(TorchIVF(index, torch.device(device), torch.bfloat16), 100, 6)

    assert recall(ids, truth) >= recall(by_faiss(index, 100, 6)[1], truth) - 0.005 > 0.3


def test_a_mapped_index_is_copied_and_left_as_it_was(tmp_path):
    index, file = built(PLAIN[1]), str(tmp_path / "index.faiss")
    faiss.write_index(index, file)
    wanted = by_faiss(index, 10, 3)[0]

    for flag in (faiss.IO_FLAG_MMAP, faiss.IO_FLAG_MMAP_IFC):
        engine = TorchIVF(faiss.read_index(file, flag), CPU)
        np.testing.assert_allclose(by_torch(engine, 10, 3)[0], wanted, atol=0.02)


def test_an_empty_index_finds_nothing_and_no_queries_give_no_rows():
    index = faiss.clone_index(built(PLAIN[1]))
    index.reset()
    engine = TorchIVF(index, CPU)

    distances, ids = engine.search(QUERIES[:1], 5, 2)

    assert distances.tolist() == [[np.inf] * 5] and ids.tolist() == [[-1] * 5]
    assert engine.search(QUERIES[:0], 5, 2)[1].shape == (0, 5)


@pytest.mark.parametrize(
    "factory",
    ["Flat", "IVF4,Flat", "IVF4,PQ4x6np", "IVF4,PQ4x4fs", "IVF4_HNSW4,PQ4x4np", "L2norm,IVF4,PQ4x4np"],
)
def test_other_indexes_are_refused(factory):
    index = built(factory)

    assert not TorchIVF.supports(index)
    with pytest.raises(UserError, match="FAISS"):
        TorchIVF(index, CPU)


def test_nprobe_must_be_positive():
    with pytest.raises(UserError, match="nprobe is 0"):
        TorchIVF(built("ours"), CPU).search(QUERIES, 1, 0)
