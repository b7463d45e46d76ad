"""The records of each file format, named `file:LINE` or `file#NUMBER`."""

import csv
import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from datastore.corpus import streams
from datastore.corpus.config import CorpusOptions
from datastore.corpus.sources import Source
from datastore.corpus.streams import Advance
from datastore.errors import UserError

Records = Iterator[tuple[str, Any]]

_BLANK = re.compile(r"[\s\ufeff]*")
_DELIMITERS = {".csv": ",;\t|", ".tsv": "\t,;|"}


def read_records(
    source: Source, options: CorpusOptions, fields: Collection[str], advance: Advance
) -> Records | None:
    """The records of a file, or None for plain text. Tables may leave out columns not among `fields`."""
    suffix = streams.suffixes(source)[0]
    if suffix in (".json", ".jsonl", ".ndjson", ".jsonlines"):
        return _json(source.name, streams.chunks(source, options.encoding, advance))
    if suffix in _DELIMITERS:
        lines = streams.lines(source.name, streams.chunks(source, options.encoding, advance))
        return _csv(source.name, lines, _DELIMITERS[suffix], options.quoting, fields)
    if suffix in (".parquet", ".pq", ".arrow", ".arrows", ".feather"):
        return _table(source, fields, advance)
    return None


class _JsonScanner:
    """JSON values one at a time, with their lines. Streaming parsers give no line numbers."""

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


def _json(name: str, chunks: Iterator[str]) -> Records:
    """One array of records, or records one after another. The suffix does not tell which."""
    scanner = _JsonScanner(name, chunks)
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


def _csv(name: str, lines: Iterable[str], delimiters: str, quoting: bool, fields: Collection[str]) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), streams.RECORD_LIMIT))
    ended = (line + "\n" for line in lines)
    numbered = ((number, line) for number, line in enumerate(ended, 1) if line.strip())
    first, header_line = next(numbered, (1, ""))
    style = csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE
    headers = {
        mark: [cell.strip() for cell in next(csv.reader([header_line], delimiter=mark, quoting=style), [])]
        for mark in delimiters
    }
    # Spreadsheets choose the delimiter by locale. The right one sets a wanted field apart in the header.
    delimiter = next((mark for mark in delimiters if set(headers[mark]) & set(fields)), delimiters[0])
    header = headers[delimiter]
    _wanted_columns(name, header, fields)
    rows, line = csv.reader(ended, delimiter=delimiter, quoting=style, strict=True), first + 1
    try:
        for row in rows:
            if len(row) != len(header) and any(row[len(header) :] if len(row) > len(header) else row):
                raise csv.Error(f"it has {len(row)} cells, and the header {len(header)}")
            if row:
                yield f"{name}:{line}", dict(zip(header, row, strict=False)) if any(row) else None
            line = first + rows.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{name}:{line} is not a valid row ({error}). Mend it, or pass --no-quoting if the file's "
            "double quotes are plain text."
        ) from None


def _wanted_columns(name: str, columns: list[str], fields: Collection[str]) -> list[str]:
    wanted = [column for column in columns if column in fields]
    if columns and not wanted:
        raise missing_field(name, next(iter(fields)), columns)
    if len(set(wanted)) < len(wanted):
        raise UserError(f"{name} has several columns named {max(wanted, key=wanted.count)!r}. Rename one.")
    return wanted


def missing_field(name: str, field: str, present: Iterable[str]) -> UserError:
    return UserError(
        f"{name} has no field {field!r}, only {str(list(present))[1:-1]:.300}. Name the right one with "
        "--text-field, --messages-field, or --source-field and --target-field."
    )


def _table(source: Source, fields: Collection[str], advance: Advance) -> Records:
    with streams.open_bytes(source, advance) as file:
        numbers = itertools.count(1)
        for batch in _batches(source, file, fields):
            columns = [_values(column) for column in batch.columns]
            names = batch.schema.names
            for row in zip(*columns, strict=True):
                yield f"{source.name}#{next(numbers)}", dict(zip(names, row, strict=True))


def _batches(source: Source, file: Any, fields: Collection[str]) -> Iterator[pa.RecordBatch]:
    suffix, compression = streams.suffixes(source)
    if suffix in (".parquet", ".pq"):
        table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        columns = _wanted_columns(source.name, table.schema_arrow.names, fields)
        yield from table.iter_batches(256, columns=columns, use_threads=False)
        return
    if not compression and file.peek(6).startswith(b"ARROW1"):
        reader = pa.ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = reader = pa.ipc.open_stream(file)
    columns = _wanted_columns(source.name, reader.schema.names, fields)
    for batch in batches:
        for start in range(0, len(batch), 1024):
            yield batch.select(columns).slice(start, 1024)


def _values(column: pa.Array) -> list[Any]:
    """Python values, but arrays for lists of token ids, which are slow to convert one by one."""
    is_list = pa.types.is_list(column.type) or pa.types.is_large_list(column.type)
    if is_list and pa.types.is_integer(column.type.value_type) and not column.null_count:
        offsets = column.offsets.to_numpy()
        return np.split(column.flatten().to_numpy(zero_copy_only=False), offsets[1:-1] - offsets[0])
    return list(column.to_pylist())
