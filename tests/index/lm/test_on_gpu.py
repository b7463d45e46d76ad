"""The commands on a GPU, against the same commands in a process that cannot see one."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from tests.processes import run_json

pytestmark = pytest.mark.gpu
DEVICES = {"gpu": {}, "cpu": {"CUDA_VISIBLE_DEVICES": ""}}
PLAIN = ["--exact", "--k=16", "--temperature=5"]


def test_scores(world, tmp_path):
    for name, env in DEVICES.items():
        options = [*PLAIN, "--weight=0.3", "--dtype=float32", "--per-token", tmp_path / name]
        run_json("knn-lm", "eval", world.store, world.test, *options, env=env)

    gpu, cpu = (torch.tensor(pq.read_table(tmp_path / name)["knn_log_prob"].to_pylist()) for name in DEVICES)
    assert (gpu - cpu).abs().quantile(0.95) < 0.01  # near ties may swap the last neighbour


def test_the_default_tuning_helps(world):
    result = run_json("knn-lm", "eval", world.store, world.test)

    assert result["settings"]["tuned_on"] == "own text"
    assert result["knn_perplexity"] < 0.8 * result["base_perplexity"]


def test_generation(world):
    options = [*PLAIN, "--weight=0.9", "--dtype=float32", "--max-new-tokens=8"]
    prompt = world.train[0][:40]

    gpu, cpu = (
        run_json("knn-lm", "generate", world.store, "--prompt", prompt, *options, env=env)
        for env in DEVICES.values()
    )

    assert gpu["text"] == cpu["text"]


def test_targets(world, tmp_path):
    for name, env in DEVICES.items():
        run_json("knn-lm", "targets", world.store, "--out", tmp_path / name, *PLAIN, env=env)

    def shares(name):
        rows = pa.ipc.open_stream(tmp_path / name).read_all().to_pylist()
        return [dict(zip(row["token_id"], row["prob"], strict=True)) for row in rows]

    alike = [a == pytest.approx(b, abs=0.01) for a, b in zip(*map(shares, DEVICES), strict=True)]
    assert sum(alike) > 0.95 * len(alike)
