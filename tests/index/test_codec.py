import faiss
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from index import codec as codec_module
from index import fastscan, kmeans
from index.codec import train_codec
from index.recipe import Compressed
from tests.index.keysets import clustered, overlap, true_distances

RECIPE = Compressed(width=16, lists=32, slices=8)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@given(st.integers(1, 600), st.sampled_from([1, 5, 32, 96]), st.integers(0, 99))
def test_nearest_centroids_are_the_nearest(rows, count, seed):
    random = np.random.default_rng(seed)
    points, centroids = (torch.tensor(random.normal(size=(n, 7))).float() for n in (rows, count))

    chosen = kmeans.nearest_centroids(points, centroids, torch.float32)

    distances = true_distances(points.numpy(), centroids.numpy())
    assert distances[np.arange(rows), chosen] == pytest.approx(distances.min(1), abs=1e-4)


@given(st.integers(1, 300), st.integers(1, 5), st.integers(1, 4), st.integers(0, 99))
def test_nearest_codewords_are_the_nearest(rows, slices, width, seed):
    random = np.random.default_rng(seed)
    points = np.float32(random.normal(size=(rows, slices, width)))
    codebooks = np.float32(random.normal(size=(slices, 16, width)))

    codes = kmeans.nearest_codewords(torch.tensor(points).flatten(1), torch.tensor(codebooks))

    distances = ((points[:, :, None] - codebooks) ** 2).sum(3)
    chosen = np.take_along_axis(distances, codes.long().numpy()[:, :, None], 2)[:, :, 0]
    assert chosen == pytest.approx(distances.min(2), abs=1e-4)


def test_kmeans_is_about_as_good_as_faiss():
    points = np.float32(clustered(4000)) - 20
    reference = faiss.Kmeans(32, 64, niter=10, seed=0)
    reference.train(points)

    centroids = kmeans.train_centroids(torch.tensor(points), 64, 10, torch.float32)

    ours, theirs = (
        true_distances(points, found).min(1).mean() for found in (centroids.numpy(), reference.centroids)
    )
    assert ours < 1.1 * theirs


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "agreement"), [(torch.float32, 0.999), (torch.bfloat16, 0.9)])
@pytest.mark.parametrize("residual", [True, False])
def test_codes_equal_those_of_faiss(monkeypatch, device, dtype, agreement, residual):
    monkeypatch.setattr(codec_module, "product_dtype", lambda device: dtype)
    keys = torch.tensor(clustered(3000), device=device)
    codec = train_codec(keys, Compressed(16, 32, 8, residual), "l2", seed=0)

    lists, codes = (column.cpu().numpy() for column in codec.encode(keys))

    reference = fastscan.empty_index(codec, "l2").sa_encode(keys.float().cpu().numpy())
    assert (lists == reference[:, 0]).mean() >= agreement
    assert (codes == reference[:, 1:]).mean() >= agreement


@pytest.mark.parametrize("metric", ["l2", "ip"])
@pytest.mark.parametrize("residual", [True, False])
def test_the_codec_comes_back_out_of_its_index(monkeypatch, metric, residual):
    monkeypatch.setattr(codec_module, "product_dtype", lambda device: torch.float32)
    keys = torch.tensor(clustered(3000))
    codec = train_codec(keys, Compressed(16, 32, 8, residual), metric, seed=0)

    again = fastscan.codec_of(fastscan.empty_index(codec, metric))

    for before, after in zip(codec.encode(keys), again.encode(keys), strict=True):
        assert (before == after).float().mean() > 0.995


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (0.001, 0), (400, 0), (1, 1000)])
def test_the_scale_and_offset_of_keys_do_not_matter(scale, offset):
    keys = (np.float32(clustered(3000)) * scale + offset).astype(np.float16)
    index = fastscan.empty_index(train_codec(torch.tensor(keys), RECIPE, "l2", seed=0), "l2")
    lists, codes = (column.numpy() for column in fastscan.codec_of(index).encode(torch.tensor(keys)))
    fastscan.add_codes(index, np.bincount(lists, minlength=32), [(lists, codes)], torch.device("cpu"))
    faiss.extract_index_ivf(index).nprobe = 8

    ids = index.search(np.float32(keys[:100]), 30)[1]

    assert overlap(ids, keys[:100], keys, nearest=10) > 0.9
