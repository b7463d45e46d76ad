"""knn-lm export: a store as the files that another tool reads, under that tool's names."""

import pickle
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from datastore import records
from datastore.errors import UserError
from datastore.manifest import MODEL_FILES, require_empty
from datastore.peers.config import ExportOptions
from datastore.progress import progress, say
from datastore.reader import Rows, Store
from datastore.shard import record_batch, row_bytes, schema
from datastore.storage import PARTIAL, Folder

Writer = Callable[[Store, Any], None]

# Both tools set `nprobe` on the index and ask for its direct map, which only a bare IVF index allows.
_USABLE_FACTORY = re.compile(r"IVF\d+,(Flat|PQ\d+(x8)?(np)?|SQ\w+)")


@dataclass(frozen=True)
class ExportResult:
    out: str
    rows: int
    dimension: int
    files: list[str]

    def __str__(self) -> str:
        return "\n".join([f"{self.out}: {self.rows:,} rows of width {self.dimension}", *self.files])


@dataclass(frozen=True)
class _ModelConfig:
    model_type: str


@dataclass(frozen=True)
class _IndexRecord:
    """What is needed here of the record that build-index writes."""

    checksum: str
    store: str
    factory: str
    metric: str


def export_store(options: ExportOptions) -> ExportResult:
    """Write the rows, and an index if the store has one that the tool can use. All appear at the end."""
    store, out = Store(options.store), Folder(options.out)
    writers = _writers(store, options)
    require_empty(out)
    out.sweep()
    with ExitStack() as files:
        for name, write in writers.items():
            write(store, files.enter_context(_create(out, name, store.rows * row_bytes(store.dimension))))
    return ExportResult(str(out), store.rows, store.dimension, list(writers))


def _writers(store: Store, options: ExportOptions) -> dict[str, Writer]:
    config = records.load(store.folder, f"{MODEL_FILES}/config.json", _ModelConfig)
    if config is None or not re.fullmatch(r"[\w.-]+", config.model_type):
        raise UserError(
            f"{store.folder}/{MODEL_FILES}/config.json gives no model type, which the file names need. "
            "Copy the model's config.json there."
        )
    writers: dict[str, Writer]
    if options.format == "memory-decoder":
        stem = f"{options.subset}_{store.dimension}"
        writers = {f"dstore_{config.model_type}_{stem}.arrow": _arrow, f"{options.subset}_vals.pkl": _pickle}
        index_name = f"{stem}.index"
    else:
        stem = f"{config.model_type}_{store.rows}_{store.dimension}"
        writers = {f"dstore_{stem}_keys.npy": _raw_keys, f"dstore_{stem}_vals.npy": _raw_values}
        index_name = f"index_{stem}.indexed"
    if _usable_index(store):
        return writers | {index_name: _index}
    say(
        f"No index is exported: {options.format} needs a plain IVF one over all rows. To include one, "
        "first run build-index with --name export --factory IVF4096,PQ64."
    )
    return writers


def _usable_index(store: Store) -> str | None:
    """The path of a FAISS file among the store's indexes, the default one first."""
    for name in sorted(store.indexes.sizes(), key=lambda name: name != "default"):
        record = records.load(store.indexes, f"{name}/index.json", _IndexRecord)
        is_current = record and record.store == store.manifest.identity()
        if record and is_current and record.metric == "l2" and _USABLE_FACTORY.fullmatch(record.factory):
            return store.indexes.path(f"{name}/{record.checksum}.faiss")
    return None


@contextmanager
def _create(folder: Folder, name: str, size: int) -> Iterator[Any]:
    """A file of at most about `size` bytes that appears once it is whole."""
    if folder.is_local:
        with folder.staged(name) as staged:
            with staged.open("wb") as file:
                yield file
            if not folder.publish(staged, name, replace=False):
                raise UserError(f"{folder}/{name} appeared during the export, and is kept. Give a new --out.")
        return
    # Staging would need a local disk as large as the store. S3 takes at most 10,000 parts.
    partial = f".{name}{PARTIAL}"
    try:
        folder.fs.makedirs(folder.root, exist_ok=True)
        with folder.fs.open(folder.path(partial), "wb", block_size=max(size // 9000, 50 << 20)) as file:
            yield file
        folder.fs.mv(folder.path(partial), folder.path(name))
    except UserError:
        raise
    except Exception as error:  # each fsspec driver raises its own classes
        raise UserError(f"Cannot write {folder}/{name}: {error}. Check the connection, and rerun.") from error
    finally:
        folder.remove(partial)


def _rows(store: Store) -> Iterator[Rows]:
    with progress("Exporting", store.rows) as bar:
        for rows in store.batches():
            yield rows
            bar.update(len(rows.values))


def _arrow(store: Store, file: Any) -> None:
    with pa.ipc.new_stream(file, schema(store.dimension)) as stream:
        for _, keys, values in _rows(store):
            stream.write_batch(record_batch(keys, values))


def _raw_keys(store: Store, file: Any) -> None:
    for rows in _rows(store):
        file.write(rows.keys.data.cast("B"))


def _raw_values(store: Store, file: Any) -> None:
    file.write(store.values.data.cast("B"))


def _pickle(store: Store, file: Any) -> None:
    """A pickle of `torch.from_numpy(numpy.frombuffer(values, "<i8"))`, the tensor that MemoryDecoder loads.

    pickle.dump would hold two more copies of the values in memory.
    """
    file.write(pickle.PROTO + b"\x05" + pickle.GLOBAL + b"torch\nfrom_numpy\n")
    file.write(pickle.GLOBAL + b"numpy\nfrombuffer\n")
    file.write(pickle.BYTEARRAY8 + (8 * store.rows).to_bytes(8, "little"))
    for start in range(0, store.rows, 1 << 20):
        file.write(store.values[start : start + (1 << 20)].astype("<i8").tobytes())
    file.write(pickle.UNICODE + b"<i8\n" + pickle.TUPLE2 + pickle.REDUCE)
    file.write(pickle.TUPLE1 + pickle.REDUCE + pickle.STOP)


def _index(store: Store, file: Any) -> None:
    with store.indexes.fs.open(_usable_index(store), "rb") as index:
        shutil.copyfileobj(index, file, 1 << 24)
