"""Options of the commands that read and write the stores of MemoryDecoder and knn-transformers."""

import re
from dataclasses import dataclass
from typing import Literal

from tyro.conf import Positional

from datastore.config import KeyOptions, LoadOptions, Location
from datastore.errors import UserError, require_positive


@dataclass(frozen=True, kw_only=True)
class ImportOptions(LoadOptions, KeyOptions):
    """Make a store from the files of MemoryDecoder or knn-transformers, bit for bit."""

    path: Positional[Location]
    """A dstore_*.arrow or dstore_*_keys.npy file, or the folder that holds one."""
    model: Location
    """The model that made the keys, by name or folder."""
    out: Location
    """The store to make: a folder or an fsspec URL."""
    shard_rows: int | None = None
    """The most rows in a shard. Default: 256 MB of rows."""

    def __post_init__(self) -> None:
        require_positive(self, "context", "stride", "shard_rows")


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """Write a store as the files that MemoryDecoder or knn-transformers reads, bit for bit."""

    store: Positional[Location]
    format: Literal["memory-decoder", "knn-transformers"]
    out: Location
    """A new or empty folder, or an fsspec URL."""
    subset: str = "train"
    """The name of the split in MemoryDecoder's file names."""

    def __post_init__(self) -> None:
        if self.format not in ("memory-decoder", "knn-transformers"):
            raise UserError(f"--format {self.format} is unknown. Give memory-decoder or knn-transformers.")
        if not re.fullmatch("[A-Za-z0-9-]+", self.subset):
            raise UserError(f"--subset {self.subset} cannot be part of a file name. Use letters and digits.")
