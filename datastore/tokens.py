"""Read a corpus's stored tokens by range, and cut them into shards."""

import math

import numpy as np

from datastore.errors import UserError
from datastore.plan import Part
from datastore.shard import SHARD_BYTES, row_bytes
from datastore.storage import Folder
from datastore.windows import TOKEN, Span, Windowing, value_positions

# A small corpus still gets up to this many shards, so that a crash costs little, but no tiny ones.
SOME_SHARDS, FEW_ROWS = 64, 16384


class TokenFiles:
    """The parts of one corpus, as one sequence of TOKEN."""

    def __init__(self, folder: Folder, parts: list[Part], windowing: Windowing) -> None:
        self.folder, self.parts, self.windowing = folder, parts, windowing
        self.edges = np.cumsum([0, *(part.tokens for part in parts)])
        self.size = int(self.edges[-1])
        self.longest_window = windowing.context * (2 if windowing.encoder_decoder else 1)

    def read(self, start: int, stop: int) -> np.ndarray:
        pieces = []
        for number in np.flatnonzero((self.edges[:-1] < stop) & (self.edges[1:] > start)):
            part, offset = self.parts[number], int(self.edges[number])
            first, last = (
                max(start - offset, 0) * TOKEN.itemsize,
                min(stop - offset, part.tokens) * TOKEN.itemsize,
            )
            pieces.append(self.folder.read(f"{part.name}.tokens", first, last) if last > first else b"")
            if len(pieces[-1]) != last - first:
                raise UserError(f"{self.folder}/{part.name}.tokens is cut short. Restore it from a copy.")
        return np.frombuffer(b"".join(pieces), TOKEN)

    def span(self, start: int, stop: int) -> tuple[int, Span]:
        """The rows whose values stand at [start, stop), and the position of the span's first token."""
        origin = max(start - self.longest_window, 0)
        tokens = self.read(origin, stop)
        return origin, Span(tokens, start - origin + value_positions(tokens[start - origin :]))

    def cut(self, most_rows: int) -> list[tuple[int, int]]:
        """Each shard's end position and row count. Shards end between windows wherever one fits."""
        cuts: list[tuple[int, int]] = []
        start, left, length = 0, sum(part.rows for part in self.parts), most_rows + 2 * self.longest_window
        while left > most_rows:
            origin, span = self.span(start, start + length)
            edges = span.window_edges()
            if edges[-1] <= most_rows + self.longest_window and start + length < self.size:
                length *= 2  # few tokens are values here, so look further
                continue
            rows = int(edges[np.searchsorted(edges, most_rows, side="right") - 1])
            rows = rows or (int(edges[1]) if self.windowing.encoder_decoder else most_rows)
            start, left = origin + int(span.positions[rows - 1]) + 1, left - rows
            cuts.append((start, rows))
        return [*cuts, (self.size, left)] if left else cuts


def default_shard_rows(rows: int, dimension: int, ranks: int, context: int) -> int:
    """Rows per shard: within the byte cap, in a number of shards that the ranks share evenly."""
    cap = max(SHARD_BYTES // row_bytes(dimension), 1)
    shards = max(math.ceil(rows / cap), min(SOME_SHARDS, rows // FEW_ROWS), 1)
    # Shards end at a window's edge, short of the limit; the slack keeps that from adding one more.
    return min(cap, math.ceil(rows / (math.ceil(shards / ranks) * ranks)) + context // 2)
