"""A corpus as a store keeps it: its tokens, and the shards that they will fill."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from datastore import records
from datastore.manifest import Settings, shard_name
from datastore.storage import Folder


@dataclass(frozen=True)
class Origin:
    """What a corpus was made from. Two are the same corpus if their contents and options are."""

    files: list[str]
    digests: list[str]
    options: dict[str, Any]
    """The corpus options that differ from their defaults."""

    def is_same(self, other: Origin) -> bool:
        return (self.digests, self.options) == (other.digests, other.options)


@dataclass(frozen=True)
class Part:
    """The tokens of one file, or of a run of small ones."""

    name: str
    """Its files in the store are NAME.tokens, NAME.documents.arrow and NAME.json."""
    tokens: int
    rows: int
    documents: int
    skipped: int
    full: bool
    """Whether --max-tokens ended the corpus here."""
    checksums: dict[str, str]
    seconds: float


@dataclass(frozen=True)
class PlannedShard:
    name: str
    start: int
    stop: int
    """Its rows are the values at token positions [start, stop) of the corpus."""
    rows: int


@dataclass(frozen=True)
class Plan:
    number: int
    settings: Settings
    origin: Origin
    parts: list[Part]
    cuts: list[tuple[int, int]]
    """For each shard, the token position it stops before, and its row count."""

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    def shards(self) -> Iterator[PlannedShard]:
        start = 0
        for number, (stop, rows) in enumerate(self.cuts):
            yield PlannedShard(shard_name(self.number, number), start, stop, rows)
            start = stop


def corpus_folder(number: int) -> str:
    return f"corpora/{number:05d}"


def plan_name(number: int) -> str:
    return f"{corpus_folder(number)}/plan.json"


def load_plans(folder: Folder) -> list[Plan]:
    numbers = [int(name) for name in folder.sizes("corpora") if name.isdigit()]
    return [plan for number in numbers if (plan := records.load(folder, plan_name(number), Plan))]
