"""Compute the missing shards: each rank its own, or all through the main rank."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from datastore.keys import KeyExtractor, to_host
from datastore.plan import Plan, PlannedShard
from datastore.progress import progress
from datastore.ranks import Ranks
from datastore.shard import BATCH_BYTES, SHARD_BYTES, PendingRows, ShardWriter, row_bytes
from datastore.storage import Folder
from datastore.tokens import TokenFiles
from datastore.windows import Span

# Compiling takes about a minute, and repays it only on a job with this many seconds left. It is for GPUs:
# torch cannot compile the packed weights that make a CPU quick.
WORTH_COMPILING = 240


class Piece(NamedTuple):
    """The rows of one record batch."""

    shard: str
    span: Span
    opens_shard: bool
    ends_shard: bool


class Filler:
    def __init__(self, folder: Folder | None, plan: Plan, extractor: KeyExtractor, ranks: Ranks) -> None:
        """`folder` is None on the ranks of a gathering build that must not touch the store."""
        self.folder, self.plan, self.extractor, self.ranks = folder, plan, extractor, ranks
        self._pieces_done = 0

    def fill(self, shards: Sequence[PlannedShard], gather: bool) -> None:
        own = shards if gather else self.ranks.share(shards)
        total, own_rows = sum(shard.rows for shard in shards), sum(shard.rows for shard in own)
        self._rows_left = total // self.ranks.count
        # The main rank's share stands for the whole job, so that no rank waits to report.
        scale = self.ranks.count if gather else total / max(own_rows, 1)
        with (
            progress("Keys", self.plan.rows, done=self.plan.rows - total, show=self.ranks.is_main) as bar,
            ShardWriter(self.folder, self.plan.settings.dimension)
            if self.folder
            else nullcontext() as writer,
        ):

            def compute(span: Span) -> PendingRows:
                return self._compute(span, lambda rows: bar.update(min(int(rows * scale), bar.total - bar.n)))

            pieces = self._pieces(own)
            done = self._gathered(pieces, compute) if gather else ((p, compute(p.span)) for p in pieces)
            for piece, rows in done:
                assert writer is not None
                if piece.opens_shard:
                    writer.begin(piece.shard)
                writer.write(rows)
                if piece.ends_shard:
                    writer.end()
            bar.update(bar.total - bar.n)

    def _pieces(self, shards: Sequence[PlannedShard]) -> Iterator[Piece]:
        if self.folder is None:
            return
        tokens = TokenFiles(self.folder, self.plan.parts, self.plan.settings.windowing)
        size = row_bytes(self.plan.settings.dimension)
        # Several batches to a piece, so that sorting by length has something to choose from.
        rows = min(max(BATCH_BYTES // size, 4 * self.extractor.batch_tokens), SHARD_BYTES // size)
        for shard in shards:
            spans = tokens.span(shard.start, shard.stop)[1].split(rows)
            for number, span in enumerate(spans):
                yield Piece(shard.name, span, number == 0, number == len(spans) - 1)

    def _gathered(
        self, pieces: Iterator[Piece], compute: Callable[[Span], PendingRows]
    ) -> Iterator[tuple[Piece, PendingRows]]:
        """Deal one piece to each rank, and collect their rows on the main one, until none is left."""
        while True:
            dealt = list(itertools.islice(pieces, self.ranks.count))
            spans = [piece.span for piece in dealt] + [None] * (self.ranks.count - len(dealt))
            more, span = self.ranks.scatter([(bool(dealt), span) for span in spans])
            if not more:
                return
            results = self.ranks.gather(None if span is None else compute(span)())
            for piece, rows in zip(dealt, results, strict=False):
                yield piece, lambda rows=rows: rows  # type: ignore[misc, return-value]

    def _compute(self, span: Span, advance: Callable[[int], object]) -> PendingRows:
        began = time.perf_counter()
        keys = self.extractor.keys(span, advance)
        self._pieces_done += 1
        self._rows_left -= len(keys)
        seconds_left = (time.perf_counter() - began) / len(keys) * self._rows_left
        if keys.is_cuda and self._pieces_done == 2 and seconds_left > WORTH_COMPILING:  # the first warms up
            self.extractor.compile(span)
        return to_host(keys, span.values)
