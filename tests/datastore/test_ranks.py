"""Any number of real processes give the same store."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.processes import Process, free_port, run_json, run_ranks, start_ranks, wait_until
from tests.reference import assert_same_keys, text_rows, write_jsonl
from tests.stores import read_store

BIN = Path(sys.executable).parent


@pytest.mark.parametrize(
    ("ranks", "flags"), [(1, []), (2, []), (3, []), (1, ["--gather"]), (2, ["--gather"])]
)
def test_ranks_share_uneven_work(job, tmp_path, ranks, flags):
    result = run_ranks(ranks, *job.command, "--out", tmp_path, *flags)

    assert (result["rows"], result["dimension"]) == job.keys.shape
    job.check(tmp_path)


@pytest.mark.parametrize("flags", [[], ["--gather"]])
def test_more_ranks_than_windows(tiny_model, tmp_path, flags):
    corpus = write_jsonl(tmp_path / "one.jsonl", ["the cat sees a dog"])

    run_ranks(
        3,
        "build-datastore",
        corpus,
        "--model",
        tiny_model(),
        "--dtype",
        "float32",
        "--out",
        tmp_path / "store",
        *flags,
    )

    keys, values, _ = text_rows(tiny_model(), ["the cat sees a dog"], 128, 64)
    assert read_store(tmp_path / "store")[1].tolist() == values.tolist()
    assert_same_keys(read_store(tmp_path / "store")[0], keys)


def test_gathering_needs_no_shared_storage(job, tmp_path):
    nodes = [tmp_path / f"node{rank}" for rank in range(3)]
    for node in nodes:
        node.mkdir()

    apart = start_ranks(2, *job.command, "--out", "store", cwd=nodes.__getitem__)
    assert "--gather" in apart[1].error()
    assert "Lost contact with another rank" in apart[0].error()
    run_ranks(3, *job.command, "--out", "store", "--gather", cwd=nodes.__getitem__)

    job.check(nodes[0] / "store")
    assert [list(node.iterdir()) for node in nodes[1:]] == [[], []]


@pytest.mark.parametrize("launcher", ["torchrun", "accelerate"])
def test_launchers(job, tmp_path, launcher):
    port = free_port()
    launch = {
        "torchrun": f"torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}",
        # Without GPUs, this mode runs its processes on gloo.
        "accelerate": f"accelerate launch --multi_gpu --num_processes 2 --main_process_port {port}",
    }[launcher].split() + ["--no_python"]
    command = [
        BIN / launch[0],
        *launch[1:],
        BIN / job.command[0],
        *job.command[1:],
        "--out",
        tmp_path,
        "--json",
    ]

    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300)

    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["rows"] == len(job.values)
    job.check(tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [[], ["--gather"]])
def test_nccl(job, tmp_path, flags):
    command = [
        BIN / "torchrun",
        "--nproc-per-node",
        "gpu",
        "--no-python",
        BIN / job.command[0],
        *job.command[1:],
    ]

    subprocess.run([*map(str, command), "--out", tmp_path, *flags], check=True, timeout=300)

    job.check(tmp_path)


def test_a_dead_worker_ends_the_job_and_other_workers_finish_it(job, tmp_path):
    command = [*job.command, "--shard-rows", "4", "--out", tmp_path]
    build = Process(*command, "--workers", "2")
    wait_until(lambda: any(tmp_path.glob("receipts/*.json")), build)
    workers = psutil.Process(build.pid).children()

    workers[1].kill()

    assert "Rank 1 died with signal SIGKILL" in build.error()
    assert not any(worker.is_running() for worker in workers)
    assert 0 < run_json(*command, "--workers", "2")["new_rows"] < len(job.values)
    job.check(tmp_path)


def test_workers_end_with_the_command_that_started_them(job, tmp_path):
    build = Process(*job.command, "--shard-rows", "1", "--out", tmp_path, "--workers", "2")
    wait_until(lambda: any(tmp_path.glob("receipts/*.json")), build)
    workers = psutil.Process(build.pid).children()

    os.kill(build.pid, signal.SIGKILL)

    _, alive = psutil.wait_procs(workers, timeout=20)
    assert [worker for worker in alive if worker.status() != psutil.STATUS_ZOMBIE] == []
    assert not (tmp_path / "manifest.json").exists()


def test_an_error_on_the_main_rank_reaches_all_without_a_traceback(job, tmp_path):
    ranks = start_ranks(
        2, "build-datastore", tmp_path / "absent.txt", *job.command[2:], "--out", tmp_path / "store"
    )

    assert all("absent.txt" in rank.error() for rank in ranks)
