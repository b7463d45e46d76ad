import hashlib
import io
import json
import pickle

import faiss
import fsspec
import numpy as np
import pyarrow as pa
import pytest
import torch

from datastore.errors import UserError
from datastore.peers import files
from datastore.peers.config import ExportOptions, ImportOptions
from datastore.peers.exporting import export_store
from datastore.peers.importing import import_store
from datastore.reader import Store
from index.build import make_index
from index.config import IndexOptions
from tests.models import WIDTH
from tests.stores import read_store, read_streams, write_store

FORMATS = ["memory-decoder", "knn-transformers"]
ROWS = 700


@pytest.fixture(autouse=True)
def small_reads(monkeypatch):
    monkeypatch.setattr(files, "READ_BYTES", 1 << 14)


@pytest.fixture
def rows():
    """Random finite bit patterns, among them subnormals, the largest values and minus zero."""
    rng = np.random.default_rng(0)
    bits = rng.integers(0, 0x7C00, (ROWS, WIDTH)) | rng.integers(0, 2, (ROWS, WIDTH)) << 15
    bits[0, :4] = 0x8000, 0x7BFF, 0xFBFF, 1
    return bits.astype(np.uint16).view(np.float16), rng.integers(0, 256, ROWS, np.int32)


def write_peer(folder, format, keys, values):
    """As the tools themselves write. Returns the file of keys."""
    folder.mkdir(exist_ok=True)
    width = keys.shape[1]
    if format == "knn-transformers":
        stem = f"dstore_gpt2_{len(keys)}_{width}"
        keys.tofile(folder / f"{stem}_keys.npy")
        values.tofile(folder / f"{stem}_vals.npy")
        return folder / f"{stem}_keys.npy"
    kind = pa.list_(pa.from_numpy_dtype(keys.dtype), width)
    table = pa.table({"keys": pa.array(list(keys), kind), "vals": values})
    with pa.ipc.new_stream(file := folder / f"dstore_gpt2_train_{width}.arrow", table.schema) as stream:
        stream.write_table(table, max_chunksize=9)
    return file


@pytest.fixture
def run_import(tiny_model, tmp_path):
    def run(path, out=tmp_path / "store", model=None):
        return import_store(ImportOptions(path=path, model=model or tiny_model(), out=out, shard_rows=64))

    return run


def as_bytes(columns):
    return [column.tobytes() for column in columns]


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file() and file.name != ".lock"}


@pytest.mark.parametrize("format", FORMATS)
def test_rows_go_in_and_out_bit_for_bit(tmp_path, run_import, rows, format):
    original = write_peer(tmp_path / "peer", format, *rows)

    result = run_import(tmp_path / "peer")
    export_store(ExportOptions(store=tmp_path / "store", format=format, out=tmp_path / "out"))

    assert (result.rows, result.dimension) == (ROWS, WIDTH)
    assert as_bytes(read_store(tmp_path / "store")) == as_bytes(rows)
    assert (tmp_path / "store/model/tokenizer.json").exists()
    if format == "memory-decoder":
        assert as_bytes(read_streams(tmp_path / "out" / original.name)) == as_bytes(rows)
        values = pickle.loads((tmp_path / "out/train_vals.pkl").read_bytes())
        assert (values.dtype, values.tolist()) == (torch.int64, rows[1].tolist())
    else:
        exported, given = (
            {f.name: data for f, data in contents(tmp_path / d).items()} for d in ("out", "peer")
        )
        assert exported == given


@pytest.mark.parametrize("format", FORMATS)
def test_urls(tmp_path, run_import, rows, format):
    memory, root = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    write_peer(tmp_path / "peer", format, *rows)
    memory.put(str(tmp_path / "peer"), f"{root}/peer", recursive=True)

    run_import(f"{root}/peer", f"{root}/store")
    result = export_store(ExportOptions(store=f"{root}/store", format=format, out=f"{root}/out"))
    run_import(f"{root}/out")

    assert len(memory.ls(f"{root}/out")) == len(result.files) == 2
    assert as_bytes(read_store(tmp_path / "store")) == as_bytes(rows)


@pytest.mark.parametrize("format, bad", [(FORMATS[0], np.inf), (FORMATS[1], -np.inf), (FORMATS[1], np.nan)])
def test_a_key_that_is_not_finite_stops_the_import_and_a_rerun_starts_over(
    tmp_path, run_import, rows, format, bad
):
    keys = -rows[0]
    keys[500, 3] = bad
    with pytest.raises(UserError, match="row 500 .* not finite"):
        run_import(write_peer(tmp_path / "peer", format, keys, rows[1]))
    assert list((tmp_path / "store/shards").glob("*.arrow"))
    with pytest.raises(UserError, match="unfinished"):
        Store(tmp_path / "store")

    run_import(write_peer(tmp_path / "peer", format, *rows))

    assert as_bytes(read_store(tmp_path / "store")) == as_bytes(rows)


def test_a_finished_import_is_never_changed(tmp_path, run_import, rows, tiny_model):
    keys, values = rows
    file = write_peer(tmp_path / "peer", FORMATS[0], keys, values)
    run_import(file)
    before = contents(tmp_path / "store")

    assert run_import(file).rows == ROWS
    with pytest.raises(UserError, match="weights"):
        run_import(file, model=tiny_model(seed=1))
    for other in ((keys[:-1], values[:-1]), (-keys, values)):
        with pytest.raises(UserError, match="other rows"):
            run_import(write_peer(tmp_path / "peer", FORMATS[0], *other))
    assert contents(tmp_path / "store") == before


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("fault", ["width", "cut", "float32", "value", "empty"])
def test_bad_files_make_no_store(tmp_path, run_import, rows, format, fault):
    keys, values = rows
    keys, values, cause = {
        "width": (keys[:, :8].copy(), values, f"width 8, .* {WIDTH}"),
        "cut": (keys, values, "cut short"),
        "float32": (keys.astype(np.float32), values, "float16"),
        "value": (keys, values - 1, "value -1, outside"),
        "empty": (keys[:0], values[:0], "no rows"),
    }[fault]
    file = write_peer(tmp_path / "peer", format, keys, values)
    if fault == "cut":  # for Arrow, between two batches
        file.write_bytes(file.read_bytes()[:-8])

    with pytest.raises(UserError, match=cause):
        run_import(file)
    assert not (tmp_path / "store/manifest.json").exists()


def test_what_to_import_must_be_clear(tmp_path, run_import, rows):
    for format in FORMATS:
        keys = write_peer(tmp_path / "peer", format, *rows)
    (tmp_path / "train_vals.pkl").write_bytes(pickle.dumps([1]))
    keys.unlink()
    for path, cause in [
        (tmp_path / "peer", "several stores"),
        (tmp_path, "no dstore"),
        (tmp_path / "absent", "does not exist"),
        (tmp_path / "train_vals.pkl", "never read"),
        (str(keys).replace("_keys", "_vals"), "_keys.npy is missing"),
    ]:
        with pytest.raises(UserError, match=cause):
            run_import(path)


def test_an_unfilled_tail_is_kept_with_a_warning(tmp_path, run_import, rows, capsys):
    for column in rows:
        column[-40:] = 0
    assert run_import(write_peer(tmp_path / "peer", FORMATS[1], *rows)).rows == ROWS
    assert "40 rows" in capsys.readouterr().err


def test_an_out_with_other_files_is_left_alone(tmp_path, run_import, rows):
    file = write_peer(tmp_path / "peer", FORMATS[0], *rows)
    run_import(file)
    write_store(tmp_path / "unfinished", *rows)
    (tmp_path / "unfinished/manifest.json").unlink()
    before = contents(tmp_path)

    for out in (tmp_path / "peer", tmp_path / "unfinished", file):
        with pytest.raises(UserError, match="--out"):
            run_import(file, out)
        with pytest.raises(UserError, match="--out"):
            export_store(ExportOptions(store=tmp_path / "store", format=FORMATS[0], out=out))
    assert contents(tmp_path) == before


def test_only_an_index_that_the_tools_can_use_is_exported(tmp_path, run_import, rows):
    keys, store = np.random.default_rng(0).normal(size=(ROWS, WIDTH)).astype(np.float16), tmp_path / "store"
    run_import(write_peer(tmp_path / "peer", FORMATS[0], keys, rows[1]))

    def export(out, format=FORMATS[1]):
        return export_store(ExportOptions(store=store, format=format, out=tmp_path / out)).files[2:]

    make_index(IndexOptions(store=store))
    assert export("flat") == []
    make_index(IndexOptions(store=store, name="export", factory="IVF4,Flat"))
    assert export("a", FORMATS[0]) == [f"train_{WIDTH}.index"]
    assert export("b") == [f"index_gpt2_{ROWS}_{WIDTH}.indexed"]
    index = faiss.read_index(str(tmp_path / f"a/train_{WIDTH}.index"))
    index.make_direct_map()
    assert index.reconstruct(123).tolist() == keys[123].tolist()
    write_store(store, keys[:5], rows[1][:5])
    assert export("stale") == []


def test_the_real_files_of_one_tool_become_those_of_the_other(shared, tmp_path):
    peers, store = shared / "peers", tmp_path / "store"
    result = import_store(ImportOptions(path=peers / FORMATS[0], model="distilbert/distilgpt2", out=store))
    for format in FORMATS:
        export_store(ExportOptions(store=store, format=format, out=tmp_path / format))

    assert result.rows == json.loads((peers / "expected.json").read_text())["rows"]
    keys = (tmp_path / "knn-transformers/dstore_gpt2_6143_768_keys.npy").read_bytes()
    assert hashlib.sha256(keys).hexdigest() in (peers / "README.md").read_text()
    name = "knn-transformers/dstore_gpt2_6143_768_vals.npy"
    assert (tmp_path / name).read_bytes() == (peers / name).read_bytes()
    name = "memory-decoder/dstore_gpt2_train_768.arrow"
    ours, theirs = (pa.ipc.open_stream(io.BytesIO((root / name).read_bytes())) for root in (tmp_path, peers))
    assert ours.read_all().equals(theirs.read_all(), check_metadata=True)
