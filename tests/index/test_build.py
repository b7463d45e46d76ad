import shutil
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import faiss
import numpy as np
import pytest

from datastore.errors import UserError
from datastore.storage import Folder
from index import fill, keys
from index.build import make_index
from index.codec import Codec
from index.config import IndexOptions, SearchOptions
from index.search import Searcher
from tests.index.keysets import clustered, overlap
from tests.stores import read_streams, write_store

KEYS = clustered(12_000)
QUERIES = np.float32(clustered(200, seed=1))


@pytest.fixture
def store(tmp_path):
    return write_store(tmp_path / "store", KEYS, np.arange(len(KEYS)))


@pytest.fixture
def encoded(monkeypatch):
    """The number of rows in each call to the encoder."""
    calls, encode = [], Codec.encode
    monkeypatch.setattr(Codec, "encode", lambda codec, rows: calls.append(len(rows)) or encode(codec, rows))
    return calls


def index(store, **options):
    return make_index(IndexOptions(store=store, **{"workers": 1} | options))


def fail(*arguments):
    raise OSError("the disk is gone")


def files(store):
    return sorted(path.name for path in Path(store, "indexes/default").iterdir() if path.name != ".lock")


def test_faiss_opens_the_file_and_finds_row_numbers_with_the_saved_effort(store, capsys):
    result = index(store)

    opened = faiss.read_index(result.path)
    assert (opened.ntotal, result.rows, result.bytes) == (12_000, 12_000, Path(result.path).stat().st_size)
    assert faiss.extract_index_ivf(opened).nprobe == result.nprobe
    assert overlap(opened.search(QUERIES, 32)[1], QUERIES, KEYS, nearest=32) > 0.8
    assert files(store) == [Path(result.path).name, "index.json"]
    assert capsys.readouterr().err.startswith(f"Indexing 12,000 rows as {result.factory}, in about ")


@pytest.mark.parametrize("rows", [1, 5, 50])
def test_a_tiny_store_gets_a_flat_index(tmp_path, rows):
    result = index(write_store(tmp_path, KEYS[:rows], np.arange(rows)))

    assert (result.factory, result.recall) == ("Flat", 1.0)
    assert faiss.read_index(result.path).search(np.float32(KEYS[:rows]), 1)[1].ravel().tolist() == [
        *range(rows)
    ]


@pytest.mark.parametrize("factory", ["IVF64,Flat", "PCAR16,IVF64,PQ8x4fsr"])
def test_more_lists_than_rows_gets_a_remedy(tmp_path, factory):
    with pytest.raises(UserError, match="leave --factory out"):
        index(write_store(tmp_path, KEYS[:50], np.arange(50)), factory=factory)


@pytest.mark.parametrize("metric", ["l2", "ip"])
def test_a_small_store_of_wide_keys(tmp_path, metric):
    wide, queries = clustered(11_000, 400, spread=30), clustered(50, 400, seed=1, spread=30)
    result = index(write_store(tmp_path, wide, np.arange(len(wide))), metric=metric)

    ids = faiss.read_index(result.path).search(np.float32(queries), 100)[1]

    assert result.factory.endswith("x4fs") and overlap(ids, queries, wide, 10, metric) > 0.9


@pytest.mark.parametrize("dimension", [1, 2, 7])
def test_narrow_keys(tmp_path, dimension):
    result = index(write_store(tmp_path, KEYS[:, :dimension], np.arange(len(KEYS))))
    assert faiss.read_index(result.path).ntotal == len(KEYS)


def test_identical_keys(tmp_path):
    store = write_store(tmp_path, np.ones((11_000, 8)), np.full(11_000, 7))
    index(store)

    found = Searcher(store).search(np.ones((1, 8)), k=5)

    assert found.values.tolist() == [[7] * 5] and found.distances.max() < 1e-3


@pytest.mark.parametrize("metric", ["l2", "ip"])
@pytest.mark.parametrize(
    "factory",
    [
        "IVF32,SQ8",
        "PCAR16,IVF32,PQ16x4fsr",
        "IVF32,PQ16x4fs,RFlat",
        "IDMap,Flat",
        "HNSW16",
        "SQfp16",
        "NSG16",
    ],
)
def test_any_factory_string(tmp_path, monkeypatch, factory, metric):
    monkeypatch.setitem(keys.CHUNK_BYTES, "cpu", 400 * 64)
    centred = KEYS[:1000] - np.float16(20)
    result = index(write_store(tmp_path, centred, np.arange(1000)), factory=factory, metric=metric)

    ids = faiss.read_index(result.path).search(QUERIES - 20, 50)[1]

    assert result.factory == factory
    assert overlap(ids, QUERIES - 20, centred, 10, metric) > 0.7


@pytest.mark.parametrize("memory", [2_000_000, 500_000, 300_000])
def test_the_index_keeps_to_the_budget(store, memory):
    assert index(store, memory=str(memory)).bytes <= memory


def test_a_budget_too_small_states_the_minimum_before_any_work(store):
    with pytest.raises(UserError, match=r"minimum of \d+kB.*Give --memory \d+K"):
        index(store, memory="1K")
    assert not Path(store, "indexes").exists()


def test_a_rerun_does_nothing_and_other_options_rebuild(store, encoded):
    first = index(store)
    Path(first.path).with_name("tuning.json").write_text("{}")
    encoded.clear()

    again = index(store)
    assert (again.path, again.added_rows, again.recall, encoded) == (first.path, 0, first.recall, [])

    other = index(store, metric="ip")
    assert files(store) == [Path(other.path).name, "index.json", "tuning.json"]
    assert other.path != first.path


def test_a_deleted_file_and_a_replaced_store_are_indexed_again(store, tmp_path):
    Path(index(store).path).unlink()
    assert index(store).added_rows == len(KEYS)

    other = write_store(tmp_path / "other", KEYS[::-1], np.arange(len(KEYS)))
    shutil.copytree(Path(store, "indexes"), Path(other, "indexes"))
    with pytest.raises(UserError, match="built from other rows"):
        Searcher(other)
    assert index(other).added_rows == len(KEYS)


def test_a_failed_rebuild_leaves_the_old_index(store, monkeypatch):
    index(store)
    before = Searcher(store).search(QUERIES)
    monkeypatch.setattr("index.record.records.save", fail)

    with pytest.raises(OSError):
        index(store, factory="IVF8,SQ8")

    assert Searcher(store).search(QUERIES).ids.equal(before.ids)


def test_a_second_builder_is_refused(store):
    with Folder(f"{store}/indexes/default").locked(), pytest.raises(UserError, match="Another process"):
        index(store)


KILLED_AFTER_TWO_PARTS = """
import os, signal, sys
from index import build, config, fill
fill.PART_ROWS = 25_000
encode = fill.Filler._encode
def encode_or_die(filler, codec, rows, bar):
    if rows.start >= 50_000:
        os.kill(os.getpid(), signal.SIGKILL)
    return encode(filler, codec, rows, bar)
fill.Filler._encode = encode_or_die
build.make_index(config.IndexOptions(store=sys.argv[1], factory=sys.argv[2], workers=1))
"""


def test_a_killed_build_resumes_to_the_same_file(tmp_path, monkeypatch, encoded, capsys):
    store = write_store(tmp_path, clustered(100_000, 8), np.arange(100_000), shard_rows=30_000)
    factory = "PCAR8,IVF64,PQ8x4fsr"
    killed = subprocess.run(
        [sys.executable, "-c", KILLED_AFTER_TWO_PARTS, store, factory], capture_output=True
    )
    assert killed.returncode == -signal.SIGKILL and b"Encoding" in killed.stderr
    monkeypatch.setattr(fill, "PART_ROWS", 25_000)

    with monkeypatch.context() as patch:
        patch.setattr(fill, "train_codec", fail)
        resumed = index(store, factory=factory)

    assert sum(encoded) == 50_000 and "Resuming" in capsys.readouterr().err
    assert (
        Path(resumed.path).read_bytes() == Path(index(store, factory=factory, name="whole").path).read_bytes()
    )


def test_a_factory_of_faiss_resumes_from_its_checkpoint(store, monkeypatch):
    starts, chunks = [], keys.chunks

    def two_then_fail(table, start, stop, device):
        starts.append(start)
        yield from chunks(table, start, min(start + 8000, stop), device)
        if start == 0:
            fail()

    whole = index(store, factory="IVF16,SQ8", name="whole")
    monkeypatch.setattr(fill, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(keys, "chunks", two_then_fail)
    with pytest.raises(OSError):
        index(store, factory="IVF16,SQ8")

    resumed = index(store, factory="IVF16,SQ8")

    assert starts == [0, 8000]
    assert Path(resumed.path).read_bytes() == Path(whole.path).read_bytes()


def test_ranks_share_the_encoding_and_make_the_same_index(tmp_path):
    rows = 2 * fill.PART_ROWS + 100
    store = write_store(tmp_path, clustered(rows, 8), np.arange(rows), shard_rows=100_000)
    factory = "PCAR8,IVF64,PQ8x4fsr"

    alone, shared = (index(store, factory=factory, workers=count, name=f"by-{count}") for count in (1, 2))

    queries = np.float32(clustered(100, 8, seed=1))
    ours, theirs = (faiss.read_index(result.path).search(queries, 10)[1] for result in (alone, shared))
    assert shared.rows == rows and (ours == theirs).mean() > 0.95


@pytest.mark.parametrize("metric", ["l2", "ip"])
def test_an_append_encodes_only_the_new_rows(store, encoded, metric):
    index(store, metric=metric, memory="5M")
    more = clustered(3000, seed=2)
    write_store(store, more, np.arange(3000))
    with pytest.raises(UserError, match=r"lacks the 3,000 rows.*build-index \S+store --memory=5M"):
        Searcher(store)
    encoded.clear()

    result = index(store, metric=metric, memory="5M")

    assert (sum(encoded), result.added_rows, result.rows) == (3000, 3000, 15_000)
    assert (
        overlap(Searcher(store).search(QUERIES, 100).ids, QUERIES, np.vstack([KEYS, more]), 10, metric) > 0.85
    )


def test_an_append_of_other_keys_retrains(store, capsys):
    index(store)
    strange = clustered(6000, domain=1)
    write_store(store, strange, np.arange(6000))

    result = index(store)

    assert result.added_rows == 18_000 and "Retraining" in capsys.readouterr().err
    queries = clustered(100, seed=1, domain=1)
    assert overlap(Searcher(store).search(queries, 32).ids, queries, np.vstack([KEYS, strange]), 10) > 0.9


def test_a_graph_that_cannot_grow_is_built_anew(tmp_path):
    for rows in (KEYS[:500], KEYS[500:600]):
        result = index(write_store(tmp_path, rows, np.arange(len(rows))), factory="NSG16")

    assert result.added_rows == faiss.read_index(result.path).ntotal == 600


def test_a_flat_index_grows_until_the_store_outgrows_it(tmp_path):
    added = []
    for rows in (KEYS[:4000], KEYS[4000:5000], KEYS[5000:]):
        result = index(write_store(tmp_path, rows, np.arange(len(rows))))
        added.append((result.added_rows, result.factory == "Flat"))

    assert added == [(4000, True), (1000, True), (12_000, False)]


def test_training_samples_the_whole_store_and_no_more_than_it_needs(tmp_path, monkeypatch):
    prose, code = clustered(30_000, domain=0), clustered(30_000, domain=1)
    samples, train = [], fill.train_codec
    monkeypatch.setattr(
        fill, "train_codec", lambda sample, *rest: samples.append(sample) or train(sample, *rest)
    )

    index(write_store(tmp_path, np.vstack([prose, code]), np.arange(60_000), shard_rows=30_000))

    codes = {key.tobytes() for key in code}
    assert len(samples[0]) < 40_000
    assert np.mean([key.tobytes() in codes for key in samples[0].numpy()]) == pytest.approx(0.5, abs=0.01)


def test_a_remote_store(monkeypatch):
    store = write_store(f"memory://{uuid.uuid4().hex}", KEYS, np.arange(len(KEYS)))

    result = index(store)

    assert result.path.startswith(store) and index(store).added_rows == 0
    for options in ({}, {"index_memory": "100K"}, {"rescore": True}):
        ids = Searcher(store, SearchOptions(k=32, **options)).search(QUERIES).ids
        assert overlap(ids, QUERIES, KEYS, nearest=10) > 0.9
    Folder(store).remove()


def test_a_bare_stream_from_another_tool(shared, tmp_path):
    file = shutil.copy(shared / "peers/memory-decoder/dstore_gpt2_train_768.arrow", tmp_path)
    stored, values = read_streams(file)

    assert index(file).rows == 6143

    found = Searcher(file).search(stored[-50:], k=1)
    assert found.values.ravel().tolist() == values[-50:].tolist()
