"""After any failure, the same command gives the same store."""

import contextlib
import os
import random
import resource
import signal
import time

import psutil
import pytest

from datastore import BuildOptions, InspectOptions, Store, UserError, build_datastore, inspect_store
from tests.models import sentences
from tests.processes import Process, run_json, run_ranks, start_ranks, wait_until
from tests.reference import write_jsonl

KILLS = int(os.environ.get("KNN_DATASTORE_KILLS", "6"))


def published(store, pattern="shards/*.arrow"):
    return {file.name: (file.stat().st_ino, file.stat().st_mtime_ns) for file in store.glob(pattern)}


def test_kills_at_random_moments(job, tmp_path):
    """Each round kills a rank twice, with other numbers of ranks, before letting the build finish."""
    rng, landed, rounds = random.Random(0), 0, 0
    while landed < KILLS:
        store, kept = tmp_path / str(rounds := rounds + 1), {}
        command = [*job.command, "--shard-rows", "30", "--out", store]
        for _ in range(2):
            ranks = start_ranks(rng.randint(1, 3), *command, *rng.choice([[], [], ["--gather"]]))
            # Moments are counted in files written, so that they fall in every stage on any machine.
            files = len(list(store.rglob("*"))) + rng.choice([rng.randint(1, 10), rng.randint(1, 220)])
            while ranks[0].running and len(list(store.rglob("*"))) < files:
                time.sleep(0.002)
            time.sleep(rng.random() * 0.005)
            with contextlib.suppress(ProcessLookupError):
                os.kill(rng.choice(ranks).pid, signal.SIGKILL)
            landed += -signal.SIGKILL in [rank.wait().status for rank in ranks]
            assert kept.items() <= published(store).items()
            kept = published(store)
            if (store / "manifest.json").exists():
                break

        run_ranks(rng.randint(1, 3), *command)

        job.check(store)
        assert kept.items() <= published(store).items()
        assert Store(store).values.tolist() == job.values.tolist()
        assert not list(store.rglob("*.partial"))


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_keeps_the_finished_shards_and_the_tokens(job, tmp_path, stop):
    command = [*job.command, "--shard-rows", "8", "--out", tmp_path]
    build = Process(*command)
    wait_until(lambda: len(published(tmp_path, "receipts/*.json")) > 3, build)

    os.kill(build.pid, stop)

    assert build.wait().status == 128 + stop
    assert "Rerun the command to resume" in build.stderr
    assert "Traceback" not in build.stderr
    state, tokens = inspect_store(InspectOptions(store=tmp_path)), published(tmp_path, "corpora/*/*")
    assert not state.finished
    assert "unfinished" in Process("build-index", tmp_path).error()
    assert run_json(*command)["new_rows"] == len(job.values) - state.rows < len(job.values)
    assert published(tmp_path, "corpora/*/*") == tokens
    job.check(tmp_path)


def test_a_full_disk(job, tmp_path):
    command = [*job.command, "--shard-rows", "1000", "--out", tmp_path]
    build = Process(*command)
    psutil.Process(build.pid).rlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))  # room for tokens, not a shard

    assert "Free some disk space" in build.error()

    assert list(tmp_path.glob("shards/*")) == list(tmp_path.rglob("*.partial")) == []
    assert "Tokenising" not in Process(*command).wait().stderr
    job.check(tmp_path)


def test_tokenising_resumes_after_a_broken_file_is_mended(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("datastore.tokenise.PART_BYTES", 1)
    files = [write_jsonl(tmp_path / f"{n}.jsonl", sentences(5, seed=n)) for n in range(3)]
    options = BuildOptions(corpus=files, model=tiny_model(), out=tmp_path / "store")
    (tmp_path / "2.jsonl").write_text('{"text": "the cat"}\n{"text": \n')
    with pytest.raises(UserError, match=r"2\.jsonl.*2"):
        build_datastore(options)
    before = published(tmp_path, "store/corpora/*/*.tokens")

    write_jsonl(tmp_path / "2.jsonl", ["the cat"])
    build_datastore(options)

    after = published(tmp_path, "store/corpora/*/*.tokens")
    assert (len(before), len(after)) == (2, 3)
    assert before.items() <= after.items()


def test_a_second_build_is_kept_out(job, tmp_path):
    command = [*job.command, "--shard-rows", "8", "--out", tmp_path]
    first = Process(*command, "--json")
    wait_until(lambda: published(tmp_path), first)
    os.kill(first.pid, signal.SIGSTOP)

    try:
        assert "Another process is writing" in Process(*command).error()
    finally:
        os.kill(first.pid, signal.SIGCONT)

    assert first.result()["rows"] == len(job.values)
    job.check(tmp_path)


def test_a_crash_while_appending_leaves_the_old_store_usable(job, tmp_path):
    store, more = tmp_path / "store", write_jsonl(tmp_path / "more.jsonl", job.texts[2:])
    old_rows = build_datastore(BuildOptions(**job.options | {"corpus": iter(job.texts[:2])}, out=store)).rows
    command = ["build-datastore", more, "--out", store, "--append", "--shard-rows", "8"]
    append, old = Process(*command), published(store)
    wait_until(lambda: any(store.glob("shards/00001-*")), append)

    os.kill(append.pid, signal.SIGKILL)
    append.wait()

    assert Store(store).values.tolist() == job.values[:old_rows].tolist()
    assert "unfinished build of another corpus" in Process(*job.command, "--out", store, "--append").error()
    assert run_json(*command)["rows"] == len(job.values)
    assert run_json(*command)["new_rows"] == 0
    assert old.items() <= published(store).items()
    job.check(store)
