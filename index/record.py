"""An index on disk: a FAISS file named by its checksum, and the record that makes it current."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import faiss
from pydantic import StringConstraints

from datastore import records
from datastore.errors import UserError
from datastore.reader import Table
from datastore.storage import Folder
from index.config import Metric

RECORD = "index.json"


@dataclass(frozen=True, kw_only=True)
class IndexRecord:
    checksum: Annotated[str, StringConstraints(pattern="^[0-9a-f]{32}$")]
    """XXH3-128 of the FAISS file."""
    bytes: int
    rows: int
    store: str
    """The identity of the shards that hold those rows."""
    factory: str
    metric: Metric
    seed: int
    flags: list[str]
    """The options that were not defaults, for telling the user how to bring the index up to date."""
    trained_rows: int
    """The rows that the store had when the index was trained."""
    trained_recall: float
    """The share of the true nearest 32 among the index's first 32, then. Worse codes lower it."""
    recall: float
    """The share of the true nearest 32 among the index's first 1,024."""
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


@contextmanager
def written(folder: Folder, index: Any) -> Iterator[Path]:
    """The index as a FAISS file, staged for `folder.publish`."""
    with folder.staged(RECORD) as file:
        try:
            faiss.write_index(index, str(file))
        except RuntimeError as error:
            raise UserError(f"Cannot write to {folder}: {error}. Free some disk, then rerun.") from error
        yield file


@contextmanager
def reading(folder: Folder, name: str) -> Iterator[Path]:
    """A FAISS file on local disk. If FAISS objects to it in the block, it is damaged."""
    try:
        with folder.local_copy(name) as file:
            yield file
    except RuntimeError as error:
        raise UserError(f"FAISS cannot read {folder}/{name}. Delete it, and rerun build-index.") from error


def load_index(folder: Folder, name: str) -> Any:
    with reading(folder, name) as file:
        return faiss.read_index(str(file))


def make_current(folder: Folder, record: IndexRecord, file: Path) -> None:
    """Publish a staged file, switch to it in one step, then delete the files that it replaces."""
    folder.publish(file, record.file)
    records.save(folder, RECORD, record)
    for name in folder.sizes():
        if re.fullmatch(r"[0-9a-f]{32}\.faiss", name) and name != record.file:
            folder.remove(name)
