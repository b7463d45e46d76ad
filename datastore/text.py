"""Lead from a store's rows back to the tokens and documents they came from."""

import functools
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from datastore.errors import UserError
from datastore.manifest import corpus_of
from datastore.plan import Plan, PlannedShard, load_plans
from datastore.reader import Store
from datastore.storage import Folder
from datastore.tokens import TokenFiles
from datastore.windows import OPENS, Span


class Document(NamedTuple):
    name: str
    rows: range


class Passage(NamedTuple):
    document: str
    before: list[int]
    value: int
    after: list[int]


class StoredText:
    """Rows that came from `Saver` or `import` have no text: `ranges` lists those that do."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._plans = {plan.number: plan for plan in load_plans(store.folder)}
        planned = {shard.name: shard for plan in self._plans.values() for shard in plan.shards()}
        self._edges = np.cumsum([0, *(shard.rows for shard in store.manifest.shards)])
        self._shard_span = functools.lru_cache(32)(
            functools.partial(_read_shard, store.folder, self._plans, planned)
        )
        self._documents = functools.lru_cache(8)(functools.partial(_read_documents, store.folder))
        self.ranges: dict[int, range] = {}
        for start, shard in zip(self._edges.tolist(), store.manifest.shards, strict=False):
            if shard.name in planned:
                number = corpus_of(shard.name)
                self.ranges.setdefault(number, range(start, start + self._plans[number].rows))

    def has_text(self, row: int) -> bool:
        return any(row in rows for rows in self.ranges.values())

    def span(self, row: int, count: int) -> tuple[int, Span]:
        """About `count` rows from the start of the window of `row`, and the number of the first."""
        first, span = self._shard_of(row)
        edges = span.window_edges()
        start = int(edges[np.searchsorted(edges, row - first, side="right") - 1])
        stop = min(start + count, edges[-1])
        if self.store.settings.windowing.encoder_decoder:  # a target is run whole
            stop = edges[np.searchsorted(edges, stop)]
        return first + start, span.select(slice(start, stop))

    def document(self, row: int) -> Document:
        number = self._corpus_of(row)
        first = self.ranges[number].start
        for part in self._plans[number].parts:
            if row < first + part.rows:
                break
            first += part.rows
        starts, names = self._documents(part.name)
        place = int(np.searchsorted(starts, row - first, side="right")) - 1
        stop = starts[place + 1] if place + 1 < len(starts) else part.rows
        return Document(names[place].as_py(), range(first + int(starts[place]), first + int(stop)))

    def passage(self, row: int, before: int = 32, after: int = 16) -> Passage:
        """A row's value, with the tokens around it in its document."""
        first, span = self._shard_of(row)
        position = span.positions[row - first]
        earlier = span.tokens[max(position - before, 0) : position]
        later = span.tokens[position + 1 : position + 1 + after]
        start = max(np.flatnonzero(earlier["flags"] & OPENS), default=0)
        stop = min(np.flatnonzero(later["flags"] & OPENS), default=None)
        value = int(span.tokens["label"][position])
        return Passage(
            self.document(row).name, earlier["id"][start:].tolist(), value, later["id"][:stop].tolist()
        )

    def _corpus_of(self, row: int) -> int:
        for number, rows in self.ranges.items():
            if row in rows:
                return number
        raise UserError(
            f"Row {row} of {self.store.folder} came from Saver or import, which keep no text. "
            "Build the store with build-datastore to see passages."
        )

    def _shard_of(self, row: int) -> tuple[int, Span]:
        self._corpus_of(row)
        number = int(np.searchsorted(self._edges, row, side="right")) - 1
        return int(self._edges[number]), self._shard_span(self.store.manifest.shards[number].name)


def _read_shard(folder: Folder, plans: dict[int, Plan], shards: dict[str, PlannedShard], name: str) -> Span:
    planned, plan = shards[name], plans[corpus_of(name)]
    tokens = TokenFiles(folder, plan.parts, plan.settings.windowing)
    _, span = tokens.span(planned.start, planned.stop + 64)  # a little more, for the last passages
    return Span(span.tokens, span.positions[: planned.rows])


def _read_documents(folder: Folder, part: str) -> tuple[np.ndarray, Any]:
    table = pa.ipc.open_stream(folder.read(f"{part}.documents.arrow")).read_all()
    return table["row"].to_numpy(), table["name"]
