"""An index on disk: a FAISS file named by its checksum, and the record that makes it current."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import faiss
import xxhash

from datastore import records
from datastore.errors import UserError
from datastore.reader import Table
from datastore.storage import Folder
from index.config import Metric

RECORD = "index.json"


@dataclass(frozen=True, kw_only=True)
class IndexRecord:
    checksum: str
    """XXH3-128 of the FAISS file."""
    bytes: int
    rows: int
    store: str
    """The identity of the shards that hold those rows."""
    factory: str
    metric: Metric
    seed: int
    trained_rows: int
    """The rows that the store had when the index was trained."""
    trained_recall: float
    recall: float
    nprobe: int | None

    @property
    def file(self) -> str:
        return f"{self.checksum}.faiss"

    def fits(self, table: Table) -> bool:
        """Whether the rows in the index are still the table's first ones."""
        return self.rows <= table.rows and self.store == table.manifest.identity(self.rows)


def load_record(folder: Folder) -> IndexRecord | None:
    return records.load(folder, RECORD, IndexRecord)


def is_whole(folder: Folder, record: IndexRecord) -> bool:
    return folder.sizes().get(record.file) == record.bytes


def save_index(folder: Folder, index: Any, name: str | None = None) -> tuple[str, int]:
    """Publish a FAISS file, by default under its checksum. Returns its checksum and size."""
    with folder.staged(name or RECORD) as file:
        try:
            faiss.write_index(index, str(file))
        except RuntimeError as error:
            raise UserError(f"Cannot write to {folder}: {error}. Free some disk, then rerun.") from error
        with file.open("rb") as stream:
            checksum, size = hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest(), stream.tell()
        folder.publish(file, name or f"{checksum}.faiss")
    return checksum, size


def read_index(file: Path, flags: int = 0) -> Any:
    try:
        return faiss.read_index(str(file), flags)
    except RuntimeError as error:
        raise UserError(f"FAISS cannot read {file}. Delete it, and run build-index again.") from error


def load_index(folder: Folder, name: str) -> Any:
    with folder.local_copy(name) as file:
        return read_index(file)


def make_current(folder: Folder, record: IndexRecord) -> None:
    """Switch to the record's file in one step, then delete the files that it replaces."""
    records.save(folder, RECORD, record)
    for name in folder.sizes():
        if re.fullmatch(r"[0-9a-f]{32}\.faiss", name) and name != record.file:
            folder.remove(name)
