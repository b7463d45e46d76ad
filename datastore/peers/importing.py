"""knn-lm import: another tool's rows become the shards of an ordinary store."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
import xxhash

from datastore import records
from datastore.errors import UserError
from datastore.manifest import MANIFEST, SETTINGS, Manifest, corpus_of, require_empty, shard_name
from datastore.model import load_model, save_model_files
from datastore.peers.config import ImportOptions
from datastore.peers.files import ArrowFile, Batches, RawFiles, open_peer_store
from datastore.progress import progress, say
from datastore.reader import Rows, Store
from datastore.settings import check_same_settings, resolve_settings
from datastore.shard import BATCH_BYTES, SHARD_BYTES, ShardWriter, row_bytes
from datastore.storage import Folder

IMPORT = "import.json"
_INFINITY = 0x7C00  # as float16 bits. NaNs lie above it.


@dataclass(frozen=True)
class ImportRecord:
    """Written first, so that a rerun knows that the folder's unfinished shards are its own."""

    file: str


@dataclass(frozen=True)
class ImportResult:
    store: str
    rows: int
    dimension: int

    def __str__(self) -> str:
        return f"{self.store}: {self.rows:,} rows of width {self.dimension}"


def import_store(options: ImportOptions) -> ImportResult:
    """Copy the rows of a MemoryDecoder or knn-transformers store. Rerun it after an interruption."""
    peer, folder = open_peer_store(options.path), Folder(options.out)
    _check_out(folder)
    loaded = load_model(options.model, options, torch.device("cpu"))
    settings = resolve_settings(loaded, options)
    if peer.dimension != settings.dimension:
        raise UserError(
            f"The keys of {peer.name} have width {peer.dimension}, and those of {loaded.name} have "
            f"{settings.dimension}. Pass the --model that made them."
        )
    with folder.locked():
        _check_out(folder)
        if folder.exists(MANIFEST):
            store = Store(options.out)
            check_same_settings(store.settings, settings)
            _check_same_rows(peer, store)
            return ImportResult(str(folder), store.rows, store.dimension)
        records.save(folder, IMPORT, ImportRecord(peer.name))
        records.save(folder, SETTINGS, settings)
        # The file may have been mended since an earlier run, and copying costs no more than comparing.
        for leftover in ("receipts", "shards", "model"):
            folder.remove(leftover)
        folder.sweep()
        manifest = copy_rows(peer, folder, loaded.vocabulary_size, options.shard_rows)
        save_model_files(folder, loaded.model, loaded.tokenizer)
        records.save(folder, MANIFEST, manifest)
    return ImportResult(str(folder), manifest.rows, settings.dimension)


def _check_out(folder: Folder) -> None:
    taken_by_a_build = folder.exists("corpora") and not folder.exists(MANIFEST)
    if taken_by_a_build or records.load(folder, IMPORT, ImportRecord) is None:
        require_empty(folder)


def copy_rows(
    peer: ArrowFile | RawFiles, folder: Folder, vocabulary_size: int, shard_rows: int | None
) -> Manifest:
    """Write the shards, checking each row on the way."""
    size = row_bytes(peer.dimension)
    shard_rows = shard_rows or SHARD_BYTES // size
    pieces = _cut(peer.batches(), shard_rows, BATCH_BYTES // size)
    blank = 0
    with ShardWriter(folder, peer.dimension) as writer, progress("Importing", peer.about_rows) as bar:
        for number, shard in itertools.groupby(pieces, key=lambda rows: rows.start // shard_rows):
            writer.begin(shard_name(0, number))
            for rows in shard:
                _check_rows(peer.name, rows, vocabulary_size)
                blank += int(np.count_nonzero(~rows.keys[rows.values == 0].any(axis=1)))
                writer.write(functools.partial(_columns, rows))
                bar.update(len(rows.values))
            writer.end()
        bar.total = bar.n
    if not writer.shards:
        raise UserError(f"{peer.name} has no rows. Give a store with at least one.")
    if blank:
        say(f"Warning: {blank:,} rows of {peer.name} are all zero. Its build may have stopped early.")
    return Manifest(sum(shard.rows for shard in writer.shards), writer.shards)


def _columns(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    return rows.keys, rows.values


def _cut(batches: Batches, shard_rows: int, batch_rows: int) -> Iterator[Rows]:
    """Pieces of at most `batch_rows` that cross no shard's edge."""
    start = 0
    for keys, values in batches:
        while len(values):
            count = min(len(values), batch_rows, shard_rows - start % shard_rows)
            yield Rows(start, keys[:count], values[:count])
            start, keys, values = start + count, keys[count:], values[count:]


def _check_rows(name: str, rows: Rows, vocabulary_size: int) -> None:
    start, keys, values = rows
    # Two integer maxima are many times faster than np.isfinite on float16.
    if keys.view(np.int16).max() >= _INFINITY or keys.view(np.uint16).max() >= 0x8000 | _INFINITY:
        row = start + np.argmin(np.isfinite(keys).all(axis=1))
        raise UserError(
            f"The key in row {row} of {name} is not finite, and would spoil every search. "
            "Build the store again with build-datastore."
        )
    if len(outside := np.flatnonzero((values < 0) | (values >= vocabulary_size))):
        raise UserError(
            f"Row {start + outside[0]} of {name} has the value {values[outside[0]]}, outside the model's "
            f"{vocabulary_size:,} tokens. Pass the --model that made it."
        )


def _check_same_rows(peer: ArrowFile | RawFiles, store: Store) -> None:
    imported = sum(shard.rows for shard in store.manifest.shards if corpus_of(shard.name) == 0)
    if _digests(peer.batches()) != _digests(map(_columns, store.batches(0, imported))):
        raise UserError(f"The store {store.folder} holds other rows than {peer.name}. Give a new --out.")


def _digests(batches: Batches) -> tuple[bytes, bytes]:
    """Hashes of the keys and of the values, however they are batched."""
    of_keys, of_values = xxhash.xxh3_128(), xxhash.xxh3_128()
    for keys, values in batches:
        of_keys.update(keys.data)
        of_values.update(values.data)
    return of_keys.digest(), of_values.digest()
