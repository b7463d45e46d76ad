"""Read a finished store by byte range: memory stays bounded, and remote stores are never downloaded whole."""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from datastore import records
from datastore.config import Location
from datastore.errors import UserError
from datastore.manifest import MANIFEST, Manifest, read_settings
from datastore.shard import describe, schema
from datastore.storage import Folder

# Reading this much that is not wanted costs about as much as another request.
REMOTE_GAP_BYTES = 1 << 20


class Rows(NamedTuple):
    start: int
    """The number of the first row."""
    keys: np.ndarray
    """(rows, d) float16, read-only."""
    values: np.ndarray
    """(rows,) int32, read-only."""


class Table:
    """Keys and values in Arrow streams. `indexes` is where the indexes over them are kept."""

    def __init__(self, folder: Folder, manifest: Manifest, dimension: int, indexes: Folder) -> None:
        self.folder, self.manifest, self.dimension, self.indexes = folder, manifest, dimension, indexes
        self.rows = manifest.rows
        self._batches = [(shard.name, *batch) for shard in manifest.shards for batch in shard.batches]
        self._edges = np.cumsum([0, *(rows for _, rows, _, _ in self._batches)])

    def batches(self, start: int = 0, stop: int | None = None) -> Iterator[Rows]:
        """Rows [start, stop) in order, a record batch at a time."""
        for first, count, name, keys_at, values_at in self._runs(start, self.rows if stop is None else stop):
            keys = self._read(name, keys_at, np.float16, count * self.dimension)
            yield Rows(first, keys.reshape(count, -1), self._read(name, values_at, np.int32, count))

    def read_keys(self, start: int, keys: np.ndarray) -> None:
        """Fill (n, d) float16 `keys` with the rows from `start` on. Threads do this in parallel."""
        for first, count, name, keys_at, _ in self._runs(start, start + len(keys)):
            self.folder.read_into(name, keys_at, keys[first - start :][:count].view(np.uint8).data.cast("B"))

    @functools.cached_property
    def values(self) -> np.ndarray:
        """(rows,) int32: every value, read without the keys."""
        values = np.empty(self.rows, np.int32)
        for start, (name, rows, _, values_at) in zip(self._edges, self._batches, strict=False):
            values[start : start + rows] = self._read(name, values_at, np.int32, rows)
        return values

    def take(self, rows: np.ndarray) -> np.ndarray:
        """The (n, d) float16 keys of (n,) row numbers, in any order."""
        keys = np.empty((len(rows), self.dimension), np.float16)
        order = np.argsort(rows)
        ordered = rows[order].astype(np.int64)
        if len(rows) and not 0 <= ordered[0] <= ordered[-1] < self.rows:
            raise IndexError(f"Row numbers must be from 0 to {self.rows - 1}.")
        batches = np.searchsorted(self._edges, ordered, side="right") - 1
        # A map of a local file reads only the pages that are touched. A remote read is of a whole range.
        reach = self.rows if self.folder.is_local else REMOTE_GAP_BYTES // (2 * self.dimension)
        breaks = (np.diff(batches, prepend=-1) > 0) | (np.diff(ordered, prepend=0) > reach)
        for start, stop in itertools.pairwise([*np.flatnonzero(breaks), len(rows)]):
            name, _, keys_at, _ = self._batches[batches[start]]
            within = ordered[start:stop] - self._edges[batches[start]]
            first, count = int(within[0]), int(within[-1] - within[0]) + 1
            block = self._read(name, keys_at + 2 * self.dimension * first, np.float16, count * self.dimension)
            keys[order[start:stop]] = block.reshape(count, -1)[within - first]
        return keys

    def _runs(self, start: int, stop: int) -> Iterator[tuple[int, int, str, int, int]]:
        """The first row, row count, file, and offsets of the keys and values, in each record batch."""
        while start < min(stop, self.rows):
            number = int(np.searchsorted(self._edges, start, side="right")) - 1
            name, rows, keys_at, values_at = self._batches[number]
            skip = start - int(self._edges[number])
            count = min(rows - skip, stop - start)
            yield start, count, name, keys_at + 2 * self.dimension * skip, values_at + 4 * skip
            start += count

    def _read(self, name: str, offset: int, dtype: type, count: int) -> np.ndarray:
        if self.folder.is_local:
            return np.asarray(np.memmap(self.folder.path(name), dtype, "r", offset, (count,)))
        return np.frombuffer(self.folder.read(name, offset, offset + count * np.dtype(dtype).itemsize), dtype)


class Store(Table):
    """A finished store, local or remote."""

    def __init__(self, location: Location) -> None:
        folder = Folder(location)
        self.settings = read_settings(folder)
        manifest = records.load(folder, MANIFEST, Manifest)
        if manifest is None:
            raise UserError(
                f"The store {folder} is unfinished. Rerun the command that built it to finish it."
            )
        sizes = folder.sizes("shards")
        for shard in manifest.shards:
            if sizes.get(PurePosixPath(shard.name).name) != shard.bytes:
                raise UserError(
                    f"{folder}/{shard.name} is missing or has the wrong size. "
                    f"Run `knn-lm verify {folder}` to see how to redo it."
                )
        super().__init__(folder, manifest, self.settings.dimension, folder / "indexes")


def open_table(location: Location) -> Table:
    """A store, or a bare Arrow stream of `keys` and `vals` on local disk."""
    folder = Folder(location)
    if not (folder.is_local and Path(folder.root).is_file()):
        return Store(location)
    file = Path(folder.root)
    remedy = "Give a store, or make one of the file with `knn-lm import`."
    try:
        with pa.memory_map(str(file)) as mapped:
            found = pa.ipc.open_stream(mapped).schema
        dimension = found.field("keys").type.list_size
        if any(found.field(field.name).type != field.type for field in schema(dimension)):
            raise UserError(f"{file} does not hold float16 `keys` and int32 `vals`. {remedy}")
        shard = describe(file, file.name)
    except (pa.ArrowInvalid, OSError, KeyError, AttributeError) as error:
        raise UserError(f"{file} is not a whole Arrow stream of `keys` and `vals`. {remedy}") from error
    if not shard.rows:
        raise UserError(f"{file} has no rows. Give a stream with at least one.")
    if not all(0 < keys_at < shard.bytes for _, keys_at, _ in shard.batches):
        raise UserError(f"{file} is compressed, so it cannot be read in place. {remedy}")
    return Table(Folder(file.parent), Manifest(shard.rows, [shard]), dimension, Folder(f"{file}.indexes"))
