"""Find the store of another tool, check what can be checked at once, and stream its rows."""

import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa

from datastore.config import Location
from datastore.corpus.sources import Source
from datastore.corpus.streams import require_end_marker
from datastore.errors import UserError
from datastore.shard import row_bytes, schema
from datastore.storage import Folder

Batches = Iterator[tuple[np.ndarray, np.ndarray]]
"""(rows, d) float16 keys and (rows,) int32 values."""

READ_BYTES = 4 << 20


class ArrowFile:
    """MemoryDecoder's store: one Arrow stream of `keys` and `vals`."""

    def __init__(self, file: Source) -> None:
        self.name, self._file = file.name, file
        with self._open() as stream:
            types = {field.name: field.type for field in stream.schema}
        self.dimension: int = getattr(types.get("keys"), "list_size", 1)
        if any(types.get(field.name) != field.type for field in schema(self.dimension)):
            raise UserError(
                f"{self.name} has no float16 `keys` of a fixed width with int32 `vals`. "
                "Give MemoryDecoder's dstore_*.arrow file."
            )
        self.about_rows = file.size // row_bytes(self.dimension)

    def batches(self) -> Batches:
        """Tiny batches are joined, since a store's manifest lists each one."""
        waiting: list[pa.RecordBatch] = []
        rows = 0
        with self._open() as stream:
            for batch in stream:
                waiting.append(batch.select(["keys", "vals"]))
                rows += len(batch)
                if rows * row_bytes(self.dimension) >= READ_BYTES // 8:
                    yield self._arrays(waiting)
                    waiting, rows = [], 0
            if rows:
                yield self._arrays(waiting)

    def _arrays(self, batches: list[pa.RecordBatch]) -> tuple[np.ndarray, np.ndarray]:
        batch = pa.concat_batches(batches) if len(batches) > 1 else batches[0]
        keys, values = batch["keys"].flatten(), batch["vals"]
        if batch["keys"].null_count or keys.null_count or values.null_count:
            raise UserError(f"{self.name} has null keys or values. Build that store again.")
        return keys.to_numpy().reshape(-1, self.dimension), values.to_numpy()

    @contextmanager
    def _open(self) -> Iterator[Any]:
        with self._file.open() as file:
            require_end_marker(self._file, file)
            try:
                yield pa.ipc.open_stream(file)
            except pa.ArrowException as error:
                raise OSError(str(error)) from error


class RawFiles:
    """knn-transformers' store: two files that are named .npy and hold bare little-endian arrays."""

    def __init__(self, keys: Source, values: Source) -> None:
        self.name, self._keys, self._values = keys.name, keys, values
        shape = re.search(r"_(\d+)_(\d+)_keys\.npy$", keys.name)
        rows = int(shape[1]) if shape else values.size // 4
        self.about_rows, self.dimension = rows, int(shape[2]) if shape else keys.size // max(2 * rows, 1)
        for file, size, kind in ((keys, 2 * rows * self.dimension, "float16"), (values, 4 * rows, "int32")):
            if file.size != size:
                raise UserError(
                    f"{file.name} has {file.size:,} bytes, and {rows:,} rows of {kind} take {size:,}. "
                    "It is cut short or in another format: copy it again from where it was built."
                )

    def batches(self) -> Batches:
        step = max(READ_BYTES // row_bytes(self.dimension), 1)
        with self._keys.open() as keys, self._values.open() as values:
            for start in range(0, self.about_rows, step):
                rows = min(step, self.about_rows - start)
                yield (
                    np.frombuffer(keys.read(2 * rows * self.dimension), "<f2").reshape(rows, self.dimension),
                    np.frombuffer(values.read(4 * rows), "<i4").reshape(rows),
                )


def open_peer_store(location: Location) -> ArrowFile | RawFiles:
    """From any of its files, or from a folder that holds one such store."""
    place = Folder(location)
    if not place.exists():
        raise UserError(f"{place} does not exist. Check the path.")
    path = place.path(_only_store(place)) if place.fs.isdir(place.root) else place.root

    def file(path: str) -> Source:
        if not place.fs.isfile(path):
            raise UserError(f"{path} is missing. Keep the _keys.npy and _vals.npy files side by side.")
        with place.fs.open(path, "rb") as stream:
            return Source(posixpath.basename(path), stream.seek(0, 2), place.fs, path)

    if path.endswith(".pkl"):
        raise UserError(f"{place} is a pickle, which is never read. Give the dstore_*.arrow file beside it.")
    if pair := re.fullmatch(r"(.*)(keys|vals)\.npy", path):
        return RawFiles(file(f"{pair[1]}keys.npy"), file(f"{pair[1]}vals.npy"))
    return ArrowFile(file(path))


def _only_store(folder: Folder) -> str:
    names = [name for name in folder.sizes() if re.fullmatch(r"dstore_.*(\.arrow|_(keys|vals)\.npy)", name)]
    stores = sorted({name.replace("_vals.npy", "_keys.npy") for name in names})
    if len(stores) != 1:
        found = (
            f"several stores ({', '.join(stores)})" if stores else "no dstore_*.arrow or dstore_*.npy file"
        )
        raise UserError(f"{folder} holds {found}. Name the file to import.")
    return stores[0]
