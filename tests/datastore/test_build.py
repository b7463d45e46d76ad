"""What a build accepts, refuses and leaves behind."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import datasets
import numpy as np
import pytest

from datastore import BuildOptions, InspectOptions, Store, UserError, build_datastore, inspect_store
from datastore.keys import KeyExtractor
from datastore.text import StoredText
from tests.models import sentences
from tests.processes import Process, run_json
from tests.reference import load, write_jsonl
from tests.stores import write_store


def snapshot(folder):
    return {
        file: (file.read_bytes(), file.stat().st_mtime_ns) for file in folder.rglob("[!.]*") if file.is_file()
    }


@pytest.fixture(scope="module")
def built(job, tmp_path_factory):
    store = tmp_path_factory.mktemp("built") / "store"
    build_datastore(BuildOptions(**job.options, out=store))
    return store


@pytest.fixture
def store(built, tmp_path):
    return shutil.copytree(built, tmp_path / "moved")


def test_a_moved_store_opens_in_row_order(job, store):
    opened, rows = Store(store), np.random.default_rng(0).permutation(len(job.values))[:500]
    shards = [datasets.Dataset.from_file(str(file)) for file in sorted(store.glob("shards/*"))]
    keys = np.concatenate([shard.with_format("numpy")["keys"][:] for shard in shards])

    assert len(shards) > 12
    assert (
        [value for shard in shards for value in shard["vals"]]
        == opened.values.tolist()
        == job.values.tolist()
    )
    np.testing.assert_array_equal(opened.take(rows), keys[rows])
    np.testing.assert_array_equal(
        np.concatenate([batch.keys for batch in opened.batches(150, 420)]), keys[150:420]
    )


def test_large_token_ids_stay_exact(tmp_path):
    assert Store(write_store(tmp_path, np.eye(2), [32_768, 150_000])).values.tolist() == [32_768, 150_000]


def test_a_row_leads_back_to_its_text(job, store, tiny_model):
    documents = load(tiny_model())[1](job.texts).input_ids
    places = [(number, position) for number, ids in enumerate(documents) for position in range(1, len(ids))]
    text = StoredText(Store(store))

    for row, (number, position) in list(enumerate(places))[::7]:
        ids, passage = documents[number], text.passage(row, before=9, after=4)
        assert passage.document.endswith(f"corpus.jsonl:{number + 1}")
        assert passage[1:] == (
            ids[max(position - 9, 0) : position],
            ids[position],
            ids[position + 1 : position + 5],
        )
        assert text.document(row).rows == range(row - position + 1, row - position + len(ids))


def test_rows_and_disk_are_announced_before_the_model_runs(job, tmp_path):
    said = Process(*job.command, "--out", tmp_path).wait().stderr

    size = len(job.values) * (2 * 32 + 4)
    assert (
        said.index(f"{len(job.values):,} rows")
        < said.index(f"{size / 1000:.0f}kB on disk")
        < said.index("Keys")
    )


def test_rerunning_a_finished_build_does_nothing(job, store, tmp_path):
    before, copy = snapshot(store), shutil.copy(job.corpus, tmp_path / "renamed.jsonl")

    result = build_datastore(BuildOptions(**job.options | {"corpus": copy, "dtype": "auto"}, out=store))

    assert (result.rows, result.new_rows) == (len(job.values), 0)
    assert snapshot(store) == before


@pytest.mark.parametrize("finished", [True, False])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"stride": 8}, "--stride was 16, now 8"),
        ({"dtype": "bfloat16"}, "--dtype was float32, now bfloat16"),
        ({"layer": "final"}, "--layer was transformer.h.1.mlp, now final"),
        ({"split": "line"}, "--split was None, now line"),
        ({"model": 1}, "gpt2-0-0.*gpt2-0-1"),
        ({"corpus": 1}, "other.jsonl is new, .*corpus.jsonl is left out"),
    ],
)
def test_a_change_is_refused_by_name(job, store, tiny_model, tmp_path, change, message, finished):
    others = {"model": tiny_model(seed=1), "corpus": write_jsonl(tmp_path / "other.jsonl", ["a cat"])}
    if not finished:
        (store / "manifest.json").unlink()
    before = snapshot(store)

    with pytest.raises(UserError, match=message):
        build_datastore(
            BuildOptions(**job.options | {n: others.get(n, v) for n, v in change.items()}, out=store)
        )

    assert snapshot(store) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("empty.txt", "is empty"),
        ("absent.txt", "absent.txt"),
        ("corpus.jsonl --text-field body", "body"),
        ("corpus.jsonl --context 16 --stride 32", "--stride 32 is above --context 16"),
        ("corpus.jsonl --workers 0", "above zero"),
        ("corpus.jsonl --out mine", "holds other files (notes.txt)"),
        ("corpus.jsonl --out empty.txt", "is a file"),
        ("corpus.jsonl --out mine --append", "is not a store"),
        ("corpus.jsonl --model ./mine", "Cannot load the model"),
    ],
)
def test_bad_input_gets_a_message_and_harms_nothing(tiny_model, tmp_path, arguments, message):
    write_jsonl(tmp_path / "corpus.jsonl", ["the cat sees a dog"])
    (tmp_path / "empty.txt").touch()
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").write_text("keep")
    before, command = snapshot(tmp_path), ["build-datastore", "--model", tiny_model(), "--out", "store"]

    assert message in Process(*command, *arguments.split(), cwd=tmp_path).error()

    assert before.items() <= snapshot(tmp_path).items()
    assert run_json(*command, "corpus.jsonl", "--context", "8", cwd=tmp_path)["rows"] == 4


def test_inspect(job, store):
    state = run_json("knn-lm", "inspect", store)

    assert (state["rows"], state["dimension"], state["finished"]) == (*job.keys.shape, True)
    assert state["bytes"] == sum(file.stat().st_size for file in store.glob("shards/*"))
    assert state["corpora"][0]["documents"] == len(job.texts)
    assert state["seconds"]["compute"] > 0
    assert f"{len(job.values):,} of width 32" in Process("knn-lm", "inspect", store).wait().stdout


def flip(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "finding"),
    [
        (flip, "does not match its checksum"),
        (lambda file: file.write_bytes(file.read_bytes()[:-8]), "is cut short"),
        (Path.unlink, "is missing"),
    ],
)
def test_verify_finds_damage_and_its_remedy_works(job, store, damage, finding):
    shard = sorted(store.glob("shards/*"))[3]
    damage(shard)

    check = Process("knn-lm", "verify", store).wait()

    assert check.status == 1
    [problem] = check.stdout.splitlines()
    assert f"{shard} {finding}" in problem
    assert "Delete it" in problem
    shard.unlink(missing_ok=True)
    assert 0 < build_datastore(BuildOptions(**job.options, out=store)).new_rows <= 100
    assert run_json("knn-lm", "verify", store)["ok"]
    job.check(store)


def test_a_store_of_a_later_format_is_refused(store):
    settings = store / "store.json"
    settings.write_text(settings.read_text().replace('"format":1', '"format":2'))

    with pytest.raises(UserError, match="upgrade"):
        Store(store)


@pytest.mark.parametrize(
    "command", ["build-datastore", "build-index", "knn-lm", "knn-lm eval", "knn-lm import"]
)
def test_help_imports_nothing_heavy(command):
    name, *words = command.split()
    argv = [sys.executable, "-X", "importtime", Path(sys.executable).parent / name, *words, "--help"]

    done = subprocess.run(argv, capture_output=True, text=True, check=True)

    assert command in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "tyro" in imported
    assert not imported & {"torch", "numpy", "faiss", "pyarrow", "transformers"}


@pytest.mark.parametrize("options", [{}, {"max_tokens": 900}])
def test_rows_are_never_appended_twice(job, store, tmp_path, options):
    corpus = [job.corpus] if options else [job.corpus, write_jsonl(tmp_path / "new.jsonl", ["a cat"])]

    with pytest.raises(UserError, match="rows from .*corpus.jsonl. Pass --append with only the new files"):
        build_datastore(BuildOptions(corpus=corpus, out=store, append=True, **options))

    job.check(store)


def test_another_vocabulary_is_refused(job, store, tmp_path):
    model = shutil.copytree(job.options["model"], tmp_path / "model")
    file = model / "tokenizer.json"
    spec = json.loads(file.read_text())
    ids = spec["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    file.write_text(json.dumps(spec))

    with pytest.raises(UserError, match="tokenizer of .* differ"):
        build_datastore(BuildOptions(corpus=iter(["a cat"]), model=model, out=store, append=True))


def test_the_time_of_a_shards_first_batch_is_counted(tiny_model, tmp_path, monkeypatch):
    clock, keys = [0.0], KeyExtractor.keys

    def keys_in_a_minute(*arguments):
        clock[0] += 60
        return keys(*arguments)

    monkeypatch.setattr(KeyExtractor, "keys", keys_in_a_minute)
    monkeypatch.setattr("datastore.shard.time", SimpleNamespace(perf_counter=lambda: clock[0]))

    build_datastore(BuildOptions(corpus=iter(sentences(20)), model=tiny_model(), out=tmp_path, shard_rows=30))

    assert inspect_store(InspectOptions(store=tmp_path)).seconds["compute"] == clock[0] > 60


def test_a_terminal_that_lacks_a_letter_still_gets_the_answer():
    command = [Path(sys.executable).with_name("knn-lm"), "tune", "--help"]

    done = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})

    assert done.returncode == 0 and rb"\u03bb" in done.stdout
