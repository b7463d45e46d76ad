"""Cut a long text into pieces whose tokens join up to those of the whole string.

A piece begins with a little of the text before it, whose tokens are then dropped, so the tokenizer sees no
false start. A cut is made only where the tokenizer itself ends a token, however much it sees on either
side. That rules out places where tokens depend on something far away, as inside a run of digits or dashes.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from datastore.errors import UserError

Tokenise = Callable[[str], list[int]]

PIECE = 1 << 16
UNCUT_LIMIT = 1 << 25
"""Characters with no place to cut. Tokenizers need about 100 bytes of memory for each."""

# Characters seen before and after a cut. Whatever period a text repeats with, two of these are out of phase.
_BEFORE = (64, 65, 66, 68, 72, 80, 96, 128)
_AFTER = (64, 65, 66, 99)
_OVERLAP = _BEFORE[-1]
_SEARCH = 256
_CANDIDATES = [re.compile(r"\S(?= \S)"), re.compile(r"(\S)(?!\1|\Z)")]


class Piece(NamedTuple):
    name: str
    text: str
    overlap: list[int] | None = None
    """The tokens of the text repeated from the piece before. None for a document's first piece."""
    is_last: bool = True

    def own(self, ids: list[int]) -> list[int]:
        """The tokens of `text` without the overlap."""
        if not self.overlap:
            return ids
        if ids[: len(self.overlap)] != self.overlap:
            raise _uncuttable(self.name)
        return ids[len(self.overlap) :]


def cut(name: str, chunks: Iterable[str], tokenise: Tokenise) -> Iterator[Piece]:
    """The pieces of the document that the chunks make up."""
    passed: list[str] = []  # the start of the coming piece
    text, at, overlap = "", 0, None
    for chunk in chunks:
        text, at = text[at:] + chunk, 0
        while len(text) - at >= PIECE + _SEARCH + _OVERLAP:
            place = _find_cut(text, at + PIECE, tokenise)
            if place is None:
                passed.append(text[at : at + PIECE])
                at += PIECE
                if len(passed) * PIECE > UNCUT_LIMIT:
                    raise _uncuttable(name)
                continue
            yield Piece(name, "".join([*passed, text[at:place]]), overlap, is_last=False)
            passed, at = [], place - _OVERLAP
            overlap = tokenise(text[at:place])
    yield Piece(name, "".join([*passed, text[at:]]), overlap)


def _find_cut(text: str, start: int, tokenise: Tokenise) -> int | None:
    for pattern in _CANDIDATES:
        for match in itertools.islice(pattern.finditer(text, start, start + _SEARCH), 24):
            if _is_safe(text, match.end(), tokenise):
                return match.end()
    return None


def _is_safe(text: str, place: int, tokenise: Tokenise) -> bool:
    """Whether a token ends at `place`, and the same ones follow, however much of the text is seen."""
    following: dict[int, list[int]] = {}
    for left in _BEFORE:
        before = tokenise(text[place - left : place])
        for right in _AFTER if left == _BEFORE[0] else _AFTER[:1]:
            both = tokenise(text[place - left : place + right])
            if both != before + following.setdefault(right, both[len(before) :]):
                return False
    return True


def _uncuttable(name: str) -> UserError:
    return UserError(
        f"{name} cannot be cut into pieces without changing its tokens, as happens in a run of over "
        f"{UNCUT_LIMIT:,} repeating characters. Remove the run, or make shorter documents with --split."
    )
