"""JSON Lines and JSON arrays, a record at a time. Streaming JSON libraries give no line numbers."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from datastore.corpus import streams
from datastore.errors import UserError

_BLANK = re.compile(r"[\s\ufeff]*")


class _Scanner:
    def __init__(self, name: str, chunks: Iterator[str]) -> None:
        self.name, self.line = name, 1
        self._chunks, self._text, self._at = chunks, "", 0
        self._decode = json.JSONDecoder().raw_decode

    def peek(self) -> str:
        """The next character that is not blank, or nothing at the end."""
        while True:
            self._move(_BLANK.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def value(self) -> Any:
        """The value that `peek` saw the start of."""
        while True:
            try:
                value, end = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if not (may_be_cut and self._read_more()):
                    raise self.broken(error.msg.removesuffix(" at").removesuffix(" starting")) from None
            except (RecursionError, ValueError) as error:
                raise self.broken(str(error)) from None
            else:
                self._move(end)
                return value

    def broken(self, cause: str) -> UserError:
        return UserError(f"{self.name}:{self.line} is not valid JSON ({cause}). Mend or remove that record.")

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """Double the unparsed text, so that a long record is parsed only a few times."""
        rest = self._text[self._at :]
        streams.check_size(f"{self.name}:{self.line}", len(rest))
        more = list(itertools.islice(self._chunks, len(rest) // streams.CHUNK + 1))
        self._text, self._at = "".join([rest, *more]), 0
        return bool(more)


def json_records(name: str, chunks: Iterator[str]) -> Iterator[tuple[str, Any]]:
    """One array of records, or records one after another. The suffix does not tell which."""
    scanner = _Scanner(name, chunks)
    if not scanner.take("["):
        while scanner.peek():
            yield f"{name}:{scanner.line}", scanner.value()
        return
    number = 0
    while not scanner.take("]"):
        if number and not scanner.take(","):
            raise scanner.broken("Expecting ',' or ']'")
        number += 1
        scanner.peek()
        yield f"{name}#{number}", scanner.value()
    if scanner.peek():
        raise scanner.broken("More follows the array of records")
