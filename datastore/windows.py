"""Tokens as they are stored, and the windows that the model sees of them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

# id: what the model reads. label: the value this position gives, or IGNORED.
# reach: how many tokens back that value's window starts. flags: OPENS and SOURCE.
TOKEN = np.dtype([("id", "<i4"), ("label", "<i4"), ("reach", "<i4"), ("flags", "u1")])
IGNORED = -100
OPENS = 1  # the first token of a document
SOURCE = 2  # read by the encoder of an encoder-decoder


@dataclass(frozen=True)
class Windowing:
    context: int
    stride: int
    bos: int | None = None
    """The token that the tokenizer opens a document with. It replaces each later window's first token."""
    encoder_decoder: bool = False

    def starts(self, positions: np.ndarray) -> np.ndarray:
        """Where the window that supplies each value starts. Both are (n,) positions in one document."""
        opener = self.bos is not None
        stride = min(self.stride, self.context - opener)
        starts = positions // stride * stride + stride - self.context
        # At a seam the key's own token is not in the window, so the window before supplies the value.
        at_seam = positions - 1 < starts + opener
        return np.maximum(starts - stride * at_seam, 0)


def text_tokens(ids: np.ndarray, windowing: Windowing, offset: int = 0) -> np.ndarray:
    """Lay out running text: every token but the document's first is a value.

    ids: (n,) token ids, beginning `offset` tokens into their document. Returns (n,) TOKEN.
    """
    return text_tokens_at(ids, np.arange(offset, offset + len(ids)), windowing)


def text_tokens_at(ids: np.ndarray, positions: np.ndarray, windowing: Windowing) -> np.ndarray:
    """`text_tokens` for many documents at once. positions: (n,), each token's place in its document."""
    tokens = np.empty(len(ids), TOKEN)
    tokens["id"] = ids
    tokens["label"] = np.where(positions > 0, ids, IGNORED)
    tokens["reach"] = positions - windowing.starts(positions)
    tokens["flags"] = (positions == 0) * OPENS
    return tokens


def record_tokens(ids: np.ndarray, labels: np.ndarray, source_length: int = 0) -> np.ndarray:
    """Lay out a record that is one window as it stands.

    ids, labels: (n,), unshifted. For an encoder-decoder, the first `source_length` are the source and the
    rest the target. Returns (n,) TOKEN.
    """
    return record_tokens_at(ids, labels, np.arange(len(ids)), source_length)


def record_tokens_at(
    ids: np.ndarray, labels: np.ndarray, positions: np.ndarray, source_lengths: np.ndarray | int
) -> np.ndarray:
    """`record_tokens` for many records at once. positions, source_lengths: (n,), one for each token."""
    opens, in_source = positions == 0, positions < source_lengths
    tokens = np.empty(len(ids), TOKEN)
    tokens["id"] = ids
    tokens["label"] = np.where(opens | in_source, IGNORED, labels)
    tokens["reach"] = positions
    tokens["flags"] = opens * OPENS | in_source * SOURCE
    return tokens


def value_positions(tokens: np.ndarray) -> np.ndarray:
    """The position of each row's value among (n,) TOKEN."""
    return np.flatnonzero(tokens["label"] != IGNORED)


class Span(NamedTuple):
    """Consecutive rows, with all the tokens that their windows need."""

    tokens: np.ndarray
    """(n,) TOKEN."""
    positions: np.ndarray
    """(rows,) int64, ascending: where each row's value stands in `tokens`."""

    @classmethod
    def of(cls, tokens: np.ndarray) -> Span:
        return cls(tokens, value_positions(tokens))

    @property
    def values(self) -> np.ndarray:
        return self.tokens["label"][self.positions]

    @property
    def starts(self) -> np.ndarray:
        """(rows,) where each row's window starts."""
        return self.positions - self.tokens["reach"][self.positions]

    def window_edges(self) -> np.ndarray:
        """(windows + 1,) the first row of each window, then the row count."""
        return np.append(np.flatnonzero(np.diff(self.starts, prepend=-1)), len(self.positions))

    def select(self, rows: slice | np.ndarray) -> Span:
        """Some of the rows, without the tokens before or after those they need."""
        positions = self.positions[rows]
        first = positions[0] - self.tokens["reach"][positions[0]]
        return Span(self.tokens[first : positions[-1] + 1], positions - first)

    def split(self, rows: int) -> list[Span]:
        """Pieces of about `rows` rows, cut between windows so that none runs twice."""
        edges = self.window_edges()
        cuts = np.unique(edges[np.searchsorted(edges, [*range(0, edges[-1], rows), edges[-1]])])
        return [self.select(slice(start, stop)) for start, stop in zip(cuts, cuts[1:], strict=False)]
