import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

import faiss
import numpy as np
import pytest
import torch

from index.engines import scans
from tests.index.engines import cases

pytest.importorskip("triton")


@pytest.fixture(scope="module", params=cases.DEVICES)
def triton_process(request):
    """A device, and a process for it: Triton chooses between compiler and interpreter when first imported."""
    setting = ("TRITON_INTERPRET", str(int(request.param == "cpu")))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), os.putenv, setting) as pool:
        yield request.param, lambda *call: pool.submit(*call).result()


@pytest.mark.parametrize("order", cases.ORDERS)
@pytest.mark.parametrize(("metric", "k", "dimension"), [("l2", 1, 64), ("ip", 10, 5), ("l2", 20, 70)])
def test_the_fused_scan_is_exact(triton_process, order, metric, k, dimension):
    device, call = triton_process
    keys, queries = cases.whole_numbers(order, 1700, 3, dimension)

    found = call(cases.scan, "fused_scan", keys, queries, metric, k, device, 1001)

    cases.assert_exact(found, keys, queries, metric, k)


@pytest.mark.parametrize("burst", [255, 260, 264, 265, 600])
def test_a_burst_of_near_keys_around_the_capacity_loses_nothing(triton_process, burst):
    device, call = triton_process
    keys, queries = cases.whole_numbers("random", 3000, 2, 16)
    keys[2050 : 2050 + burst] = queries[1]
    keys[2050 : 2050 + burst - 1, 0] += 1  # The nearest comes last, when the shortlist is full.

    found = call(cases.scan, "fused_scan", keys, queries, "l2", 2, device, 2048)

    cases.assert_exact(found, keys, queries, "l2", 2)


def test_the_kernel_passes_its_own_check(triton_process):
    device, call = triton_process
    assert call(cases.trusted_scan_name, device, 80) == "fused_scan"


@pytest.mark.parametrize("factory", ["IVF4,PQ12x4fsr", "IVF4,PQ3x4np", "IVF4,PQ4np", "IVF40,PQ24x4fsr"])
def test_the_page_kernel_gives_distances_to_the_decoded_rows(triton_process, factory):
    device, call = triton_process
    keys, queries = np.split(np.random.default_rng(0).normal(size=(720, 24)).astype(np.float32), [700])
    index = faiss.index_factory(24, factory)
    index.train(keys)
    index.add(keys)
    wanted = cases.all_distances(queries, index.reconstruct_n(0, len(keys)), "l2")

    name, distances, ids = call(cases.search_pages, faiss.serialize_index(index), queries, device)

    assert name == "fused_products"
    np.testing.assert_array_equal(np.sort(ids), np.arange(len(keys))[None].repeat(len(queries), 0))
    np.testing.assert_allclose(distances, np.take_along_axis(wanted, ids, axis=1), atol=0.05)


@pytest.mark.parametrize("kernel", [cases.exact_kernel, cases.page_kernel])
def test_the_kernels_compile_to_hopper_matrix_instructions(tmp_path, monkeypatch, kernel):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))

    ptx, shared_bytes = cases.compile_for_h100(*kernel())

    assert "wgmma.mma_async" in ptx and "cp.async" in ptx
    assert 2 * shared_bytes <= 227 * 1024


def _drops_the_keys(shortlist, probes, block):
    pass


@pytest.mark.parametrize(("fault", "reason"), [("absent", "ModuleNotFoundError"), ("wrong", "differ")])
def test_a_faulty_kernel_gives_way_to_torch_with_one_message(monkeypatch, capsys, fault, reason):
    if fault == "absent":
        monkeypatch.setitem(sys.modules, "triton", None)
        monkeypatch.delitem(sys.modules, "index.engines.kernel", raising=False)
    else:
        monkeypatch.setattr("index.engines.kernel.append_passing", _drops_the_keys)
    scans.trusted_scan.cache_clear()

    chosen = [scans.trusted_scan(torch.device("cpu"), 8) for _ in range(2)]

    scans.trusted_scan.cache_clear()
    assert chosen == [scans.torch_scan] * 2
    assert capsys.readouterr().err.count(reason) == 1
