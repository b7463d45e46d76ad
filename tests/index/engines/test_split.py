import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from datastore.ranks import Ranks
from index.engines.split import SplitSearch
from tests.index.engines import cases


def mirrored(keys):
    """Each key and then its opposite. The centre is zero, so whole numbers need no rounding."""
    return np.stack([keys, -keys], axis=1).reshape(-1, keys.shape[1])


@pytest.mark.parametrize(
    ("backend", "counts"), [("gloo", [25, 0, 3]), pytest.param("nccl", [25], marks=pytest.mark.gpu)]
)
def test_ranks_get_exact_answers_to_their_own_queries(tmp_path, backend, counts):
    keys, queries = cases.whole_numbers("random", 1024, sum(counts), 4)
    stores = {"large": mirrored(keys), "tiny": mirrored(keys[:1])}
    for name, rows in stores.items():
        cases.table_of(tmp_path / name, rows)
    shares = np.split(queries, np.cumsum(counts)[:-1])
    for rank, share in enumerate(shares):
        np.save(tmp_path / f"queries-{rank}.npy", share)
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    worker = [f"--nproc-per-node={len(counts)}", "-m", "tests.index.engines.split_worker", tmp_path]
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if backend == "gloo" else {}

    subprocess.run(
        launch + worker, check=True, timeout=300, cwd=Path(__file__).parents[3], env=os.environ | hidden
    )

    for rank, share in enumerate(shares):
        found = np.load(tmp_path / f"found-{rank}.npz")
        for store, metric, k in [("large", "l2", 20), ("large", "ip", 900), ("tiny", "l2", 2)]:
            answer = found[f"{store}-{metric}-d"], found[f"{store}-{metric}-i"]
            assert answer[1].shape == (len(share), k)
            if len(share):
                cases.assert_exact(answer, stores[store], share, metric, k)
        assert len(counts) == 1 or "the same k" in str(found["error"])
        assert rank or found["last"].tolist() == found["tiny-l2-i"].tolist()
        assert found["none"].shape == (0, 1)


def test_one_rank_needs_no_process_group(tmp_path):
    keys, queries = cases.whole_numbers("random", 512, 4, 4)
    engine = SplitSearch(cases.table_of(tmp_path, mirrored(keys)), "l2", Ranks(alone=True))

    found = [part.cpu() for part in engine.search(torch.from_numpy(queries), 9)]

    cases.assert_exact(found, mirrored(keys), queries, "l2", 9)
