"""Every command on a real S3 server."""

import time

import numpy as np
import pytest

from datastore import BuildOptions, Store, build_datastore
from tests.processes import Process, run_json, run_ranks, wait_until
from tests.reference import assert_same_keys, write_jsonl
from tests.s3 import S3Server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as running:
        yield running


@pytest.fixture
def s3(server, monkeypatch, tmp_path):
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    return server


def download(s3, name, tmp_path):
    s3.fs.get(f"bucket/{name}/", str(tmp_path / name), recursive=True)
    return tmp_path / name


def test_every_command_takes_urls(s3, job, tmp_path):
    s3.fs.put_file(job.corpus, "bucket/text/corpus.jsonl")
    store, corpus = "s3://bucket/all", "s3://bucket/text"

    run_ranks(2, "build-datastore", corpus, *job.command[2:], "--out", store)
    run_json("build-index", store)
    remote = run_json("knn-lm", "eval", store, corpus, "--per-token", "s3://bucket/tokens.parquet")
    run_json("knn-lm", "targets", store, "--k", "8", "--out", "s3://bucket/targets.arrow")
    run_json("knn-lm", "export", store, "--format", "memory-decoder", "--out", "s3://bucket/exported")
    run_json(
        "knn-lm",
        "import",
        "s3://bucket/exported",
        "--model",
        job.options["model"],
        "--out",
        "s3://bucket/back",
    )

    job.check(download(s3, "all", tmp_path))
    job.check(download(s3, "back", tmp_path))
    assert (
        remote["knn_perplexity"] == run_json("knn-lm", "eval", tmp_path / "all", job.corpus)["knn_perplexity"]
    )
    assert (
        run_json("knn-lm", "verify", store)["rows"]
        == run_json("knn-lm", "inspect", store)["rows"]
        == len(job.values)
    )
    assert s3.fs.exists("bucket/tokens.parquet")
    assert s3.fs.exists("bucket/targets.arrow")


def test_a_build_outlasts_a_short_outage(s3, job, tmp_path):
    build = Process(*job.command, "--shard-rows", "30", "--out", "s3://bucket/short", "--json")
    wait_until(lambda: s3.fs.exists("bucket/short/receipts"), build)

    s3.stop()
    time.sleep(3)
    assert build.running
    s3.restart()

    assert build.result()["new_rows"] == len(job.values)
    job.check(download(s3, "short", tmp_path))


def test_a_long_outage_ends_the_build_and_a_rerun_resumes(s3, job, tmp_path):
    command = [*job.command, "--shard-rows", "30", "--out", "s3://bucket/long"]
    build = Process(*command, env={"KNN_DATASTORE_RETRY_SECONDS": "1"})
    wait_until(lambda: s3.fs.exists("bucket/long/receipts"), build)

    s3.stop()
    try:
        assert "Cannot reach s3://bucket/long" in build.error()
    finally:
        s3.restart()

    assert 0 < run_json(*command)["new_rows"] < len(job.values)
    job.check(download(s3, "long", tmp_path))


def test_two_builds_with_no_lock_cannot_corrupt_a_store(s3, job, tmp_path):
    twins = [
        Process(*job.command, "--out", "s3://bucket/twins", "--batch-tokens", n, "--json") for n in (32, 999)
    ]

    assert [twin.result()["rows"] for twin in twins] == [len(job.values)] * 2
    assert run_json("knn-lm", "verify", "s3://bucket/twins")["ok"]
    job.check(download(s3, "twins", tmp_path))


def test_of_two_rival_corpora_one_is_refused(s3, job, tmp_path):
    corpora = [write_jsonl(tmp_path / f"{n}.jsonl", job.texts[n:]) for n in (0, 1)]
    rivals = [
        Process("build-datastore", c, *job.command[2:], "--out", "s3://bucket/rivals", "--json")
        for c in corpora
    ]

    winner, loser = sorted((rival.wait() for rival in rivals), key=lambda rival: rival.status)

    assert "another corpus" in loser.error()
    assert run_json("knn-lm", "verify", "s3://bucket/rivals")["rows"] == winner.result()["rows"]


def test_a_filesystem_that_publishes_by_renaming(job, monkeypatch):
    store = "memory://renaming"

    build_datastore(BuildOptions(**job.options | {"corpus": iter(job.texts[:2])}, out=store))
    build_datastore(BuildOptions(corpus=iter(job.texts[2:]), out=store, append=True))

    assert_same_keys(np.concatenate([batch.keys for batch in Store(store).batches()]), job.keys)
    monkeypatch.setattr("datastore.reader.REMOTE_GAP_BYTES", 200)
    rows = np.array([900, 3, 4, 40, 3, 0])
    assert_same_keys(Store(store).take(rows), job.keys[rows])
    assert Store(store).values.tolist() == job.values.tolist()
