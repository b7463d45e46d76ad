"""A source as a stream of bytes, text or lines."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterable, Iterator
from compression import zstd
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa

from datastore.corpus.sources import Source
from datastore.errors import UserError

Advance = Callable[[int], object]

CHUNK = 1 << 18
RECORD_LIMIT = 1 << 27
"""Characters in one line or record. A whole text file has no limit."""
_ARROW_END = b"\xff\xff\xff\xff\0\0\0\0"

_DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstd.open,
    ".zstd": zstd.open,
}


def suffixes(source: Source) -> tuple[str, str]:
    """The suffixes that give the format and the compression. Either may be empty."""
    path = PurePosixPath(source.name.lower())
    return (path.with_suffix("").suffix, path.suffix) if path.suffix in _DECOMPRESSORS else (path.suffix, "")


class _Counted(io.RawIOBase):
    def __init__(self, file: Any, advance: Advance) -> None:
        self._file, self._advance = file, advance

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return int(self._file.seek(offset, whence))

    def tell(self) -> int:
        return int(self._file.tell())

    def readinto(self, buffer: Any) -> int:
        count: int = self._file.readinto(buffer)
        self._advance(count)
        return count


@contextmanager
def open_bytes(source: Source, advance: Advance) -> Iterator[Any]:
    """The decompressed content. `advance` is told the size of each read of the stored bytes."""
    with source.open() as stored:
        file = io.BufferedReader(_Counted(stored, advance), 1 << 16)
        compression = suffixes(source)[1]
        try:
            yield _DECOMPRESSORS[compression](file) if compression else file
        except (EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, pa.ArrowException) as error:
            raise OSError(str(error)) from error


def require_end_marker(source: Source, file: Any) -> None:
    """Refuse an Arrow stream that was cut between batches, which pyarrow would read short."""
    file.seek(max(file.seek(0, io.SEEK_END) - len(_ARROW_END), 0))
    if file.read() != _ARROW_END:
        raise UserError(f"{source.name} is cut short, or is not an Arrow stream. Copy or write it again.")
    file.seek(0)


def chunks(source: Source, encoding: str, advance: Advance, newline: str | None = None) -> Iterator[str]:
    """The text in chunks. By default every kind of line end becomes a line feed."""
    remedy = "If it is text, give its --encoding, such as cp1252 or utf-16. If not, leave it out with a glob."
    with open_bytes(source, advance) as file:
        text = io.TextIOWrapper(file, encoding, errors="surrogateescape", newline=newline)
        line = 1
        try:
            while chunk := text.read(CHUNK):
                if (bad := chunk.find("\0")) >= 0 or (bad := _find_surrogate(chunk)) >= 0:
                    line += chunk.count("\n", 0, bad)
                    cause = "holds a NUL" if chunk[bad] == "\0" else f"is not {encoding.removesuffix('-sig')}"
                    raise UserError(f"{source.name}:{line} {cause}. {remedy}")
                line += chunk.count("\n")
                yield chunk
        except UnicodeError as error:
            raise UserError(f"{source.name} is not {encoding}: {error}. {remedy}") from error


def _find_surrogate(text: str) -> int:
    """Where the text holds half a surrogate pair, which no tokenizer takes, or -1."""
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return -1


def checked_text(name: str, text: str) -> str:
    if _find_surrogate(text) >= 0:
        raise UserError(f"{name} holds half of a surrogate pair, which is not text. Mend or remove it.")
    return text


def lines(name: str, chunks: Iterable[str]) -> Iterator[str]:
    """Lines without their line feeds."""
    unfinished: list[str] = []
    count = 0
    for chunk in chunks:
        *finished, rest = chunk.split("\n")
        if finished:
            finished[0] = "".join([*unfinished, finished[0]])
            unfinished.clear()
            count += len(finished)
            yield from finished
        unfinished.append(rest)
        check_size(f"{name}:{count + 1}", sum(map(len, unfinished)))
    if last := "".join(unfinished):
        yield last


def check_size(name: str, characters: int) -> None:
    if characters > RECORD_LIMIT:
        raise UserError(
            f"{name} is longer than {RECORD_LIMIT:,} characters, the limit for one record. "
            "Save it as a text file, which may have any size, and read that without --split."
        )
