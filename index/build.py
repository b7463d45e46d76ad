"""build-index: choose a recipe, train and fill it, measure it, and make it the store's index."""

import time
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import faiss

from datastore.checksums import checksum
from datastore.launch import run_on_ranks
from datastore.progress import human_bytes, say
from datastore.ranks import Ranks
from datastore.reader import Table, open_table
from datastore.storage import Folder
from index.config import IndexOptions, memory_budget
from index.fill import Filler
from index.recall import NEAREST, QUERIES, Exam, set_effort
from index.recipe import Recipe, choose, over_budget, parse, takes_rows_once
from index.record import IndexRecord, is_whole, load_record, make_current, written

MOST_GROWTH = 4
"""An index is extended to this many times the rows it was trained on, and then trained anew."""
MOST_DRIFT = 0.05
"""So it is when the appended rows' recall is this far below the recall at training."""


@dataclass(frozen=True, kw_only=True)
class IndexResult:
    rows: int
    factory: str
    metric: str
    bytes: int
    recall: float
    """The share of a query's true nearest 32 rows that are among the 1,024 that the index returns."""
    nprobe: int | None
    """Lists scanned per query, for an index that has lists."""
    path: str
    """The FAISS file."""
    seconds: float
    """Spent training and filling, in this run."""
    added_rows: int
    """The rows that this run put in the index: all, the appended ones, or none."""

    def __str__(self) -> str:
        work = (
            f"{self.added_rows:,} indexed in {self.seconds:.1f} s" if self.added_rows else "already indexed"
        )
        effort = f" at nprobe {self.nprobe}" if self.nprobe else ""
        return (
            f"{self.rows:,} rows, {work}\n"
            f"{self.factory} ({self.metric}), {human_bytes(self.bytes)}, recall {self.recall:.3f}{effort}\n"
            f"{self.path}"
        )


def make_index(options: IndexOptions) -> IndexResult | None:
    """Index a store, or do what is left of that. Under a launcher, only the main rank has a result."""
    return run_on_ranks(_job, options)


def _job(options: IndexOptions, ranks: Ranks) -> IndexResult | None:
    table = open_table(options.store)
    folder = table.indexes / options.name
    recipe, old = ranks.from_main(lambda: _plan(table, folder, options))
    if old and old.rows == table.rows:
        return _result(folder, old, 0.0, 0) if ranks.is_main else None
    with folder.locked() if ranks.is_main else nullcontext():
        build = _Build(table, folder, options, ranks)
        record = build.attempt(parse(old.factory, table.dimension), old) if old else None
        added = table.rows - old.rows if old and record else table.rows
        record = record or build.attempt(recipe, None)
    assert record is not None
    return _result(folder, record, build.seconds, added) if ranks.is_main else None


def _plan(table: Table, folder: Folder, options: IndexOptions) -> tuple[Recipe, IndexRecord | None]:
    """The recipe for a new index, and the present index if it can be kept or extended."""
    budget = memory_budget(options.memory)
    recipe = choose(table.rows, table.dimension, budget, options.factory)
    old = load_record(folder)
    if not (old and old.fits(table) and is_whole(folder, old)):
        return recipe, None
    same = (old.metric, old.seed) == (options.metric, options.seed) and (
        old.factory == choose(old.trained_rows, table.dimension, budget, options.factory).factory
    )
    has_room = parse(old.factory, table.dimension).size(table.rows, table.dimension) <= budget
    outgrown = table.rows > MOST_GROWTH * old.trained_rows or old.factory == "Flat" != recipe.factory
    can_grow = old.rows == table.rows or not takes_rows_once(old.factory)
    return recipe, old if same and has_room and can_grow and not outgrown else None


class _Build:
    def __init__(self, table: Table, folder: Folder, options: IndexOptions, ranks: Ranks) -> None:
        self.table, self.folder, self.options, self.ranks = table, folder, options, ranks
        self.seconds = 0.0

    def attempt(self, recipe: Recipe, old: IndexRecord | None) -> IndexRecord | None:
        """Make a new index, or extend `old`. Every rank gets the record, or None if recall has drifted."""
        if self.ranks.is_main:
            size = human_bytes(recipe.size(self.table.rows, self.table.dimension))
            rows = f"{self.table.rows - old.rows:,} appended rows" if old else f"{self.table.rows:,} rows"
            say(f"Indexing {rows} as {recipe.factory}, in about {size}.")
        began = time.perf_counter()
        index = Filler(self.table, recipe, self.options, self.folder, old.file if old else None).run(
            self.ranks
        )
        self.seconds += time.perf_counter() - began
        return self.ranks.from_main(lambda: self._finish(index, recipe, old))

    def _finish(self, index: Any, recipe: Recipe, old: IndexRecord | None) -> IndexRecord | None:
        table, options = self.table, self.options
        if old and self._has_drifted(index, old):
            return None
        exam = Exam(table, options.metric, self.ranks.device, options.seed)
        recall = set_effort(index, exam)
        ivf = faiss.try_extract_index_ivf(index)
        with written(self.folder, index) as file:
            record = IndexRecord(
                checksum=checksum(file),
                bytes=file.stat().st_size,
                rows=table.rows,
                store=table.manifest.identity(),
                factory=recipe.factory,
                metric=options.metric,
                seed=options.seed,
                flags=_flags(options),
                trained_rows=old.trained_rows if old else table.rows,
                trained_recall=old.trained_recall if old else exam.recall(index, among=NEAREST),
                recall=recall,
                nprobe=ivf.nprobe if ivf else None,
            )
            if record.bytes > (budget := memory_budget(options.memory)):
                raise over_budget(recipe.factory, record.bytes, budget)
            make_current(self.folder, record, file)
        self.folder.remove("work")
        self.folder.sweep()
        return record

    def _has_drifted(self, index: Any, old: IndexRecord) -> bool:
        """Whether the rows that came after training are served worse, and are enough to change training."""
        if self.table.rows - old.trained_rows < max(QUERIES, self.table.rows // 100):
            return False
        exam = Exam(self.table, old.metric, self.ranks.device, old.seed, start=old.trained_rows)
        if drifted := (recall := exam.recall(index, among=NEAREST)) < old.trained_recall - MOST_DRIFT:
            say(f"New rows' recall at {NEAREST} is {recall:.2f}, not {old.trained_recall:.2f}. Retraining.")
        return drifted


def _flags(options: IndexOptions) -> list[str]:
    defaults = IndexOptions(store=options.store)
    given = {name: getattr(options, name) for name in ("memory", "factory", "metric", "seed")}
    return [f"--{name}={value}" for name, value in given.items() if value != getattr(defaults, name)]


def _result(folder: Folder, record: IndexRecord, seconds: float, added_rows: int) -> IndexResult:
    return IndexResult(
        rows=record.rows,
        factory=record.factory,
        metric=record.metric,
        bytes=record.bytes,
        recall=record.recall,
        nprobe=record.nprobe,
        path=folder.path(record.file) if folder.is_local else str(folder / record.file),
        seconds=seconds,
        added_rows=added_rows,
    )
