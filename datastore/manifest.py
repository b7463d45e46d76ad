"""What a store says about itself: its settings, written first, and its manifest, written last."""

from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal

import xxhash

from datastore import records
from datastore.errors import UserError
from datastore.storage import Folder
from datastore.windows import Windowing

SETTINGS = "store.json"
MANIFEST = "manifest.json"
MODEL_FILES = "model"


@dataclass(frozen=True)
class Fingerprint:
    """Hashes of a model's weights that can be compared whatever dtype each side was loaded in."""

    signs: str
    """Of the sign bits, which no rounding changes."""
    rounded: dict[str, str]
    """Of the weights rounded to each half precision that the loaded ones still determine."""
    vocabulary: str | None = None
    """Of the tokenizer's own tokens, where it is known."""

    def matches(self, other: Fingerprint) -> bool:
        ours, theirs = (
            {"signs": side.signs, "vocabulary": side.vocabulary} | side.rounded for side in (self, other)
        )
        return all(
            ours[name] == theirs[name]
            for name in ours
            if ours[name] is not None and theirs.get(name) is not None
        )


@dataclass(frozen=True, kw_only=True)
class Settings:
    format: Literal[1] = 1
    model: str
    fingerprint: Fingerprint
    layer: str
    dimension: int
    dtype: str
    windowing: Windowing

    def check_model(self, name: str, fingerprint: Fingerprint) -> None:
        if not self.fingerprint.matches(fingerprint):
            raise UserError(
                f"This store holds keys from the model {self.model}, but the weights or tokenizer of "
                f"{name} differ from those it was built with, so distances would be meaningless. "
                "Pass --model with the original, or build a new store."
            )


@dataclass(frozen=True)
class Shard:
    name: str
    """Its path in the store."""
    rows: int
    bytes: int
    checksum: str
    """XXH3-128 of the file."""
    batches: list[tuple[int, int, int]]
    """Each record batch's row count and the byte offsets of its keys and values, for reads by range."""


@dataclass(frozen=True)
class Manifest:
    rows: int
    shards: list[Shard]

    @property
    def corpora(self) -> set[int]:
        """The numbers of the corpora whose rows it holds."""
        return {corpus_of(shard.name) for shard in self.shards}

    def identity(self, rows: int | None = None) -> str:
        """A hash of the shards that hold the first `rows` rows, which an append leaves unchanged."""
        digest, seen = xxhash.xxh3_128(), 0
        for shard in self.shards:
            if rows is not None and seen >= rows:
                break
            digest.update(shard.checksum.encode())
            seen += shard.rows
        return digest.hexdigest()


@dataclass(frozen=True)
class Receipt:
    """A shard's done marker, and where its time went."""

    shard: Shard
    seconds: dict[str, float]


def receipt_name(shard_name: str) -> str:
    return f"receipts/{PurePosixPath(shard_name).stem}.json"


def shard_name(corpus: int, number: int) -> str:
    return f"shards/{corpus:05d}-{number:07d}.arrow"


def corpus_of(shard_name: str) -> int:
    return int(shard_name.removeprefix("shards/").partition("-")[0])


def read_settings(folder: Folder) -> Settings:
    settings = records.load(folder, SETTINGS, Settings)
    if settings is None:
        raise UserError(
            f"{folder} is not a store: it has no {SETTINGS}. Give the folder that build-datastore wrote."
        )
    return settings


def require_empty(folder: Folder) -> None:
    """Refuse to start a store where anything else is kept."""
    if folder.exists() and folder.fs.isfile(folder.root):
        raise UserError(f"--out {folder} is a file, and a store is a folder. Give a new or empty folder.")
    if names := list(folder.sizes()):
        raise UserError(
            f"--out {folder} holds other files ({', '.join(names[:3])}), which are left untouched. "
            "Give a new or empty folder."
        )
