"""The records of each file format, named `file:LINE` or `file#NUMBER`."""

import csv
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from datastore.corpus import streams
from datastore.corpus.config import CorpusOptions
from datastore.corpus.json_stream import json_records
from datastore.corpus.sources import Source
from datastore.corpus.streams import Advance
from datastore.errors import UserError

Records = Iterator[tuple[str, Any]]

_FORMATS = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson", ".jsonlines"], "json"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".arrow", ".arrows", ".feather"], "arrow"),
    ".csv": "csv",
    ".tsv": "tsv",
}
_DELIMITERS = {"csv": ",;\t|", "tsv": "\t,;|"}
_USUAL_FIELDS = [
    ["input_ids", "labels", "attention_mask"],
    ["input_ids", "labels"],
    ["text"],
    ["messages"],
    ["prompt", "completion"],
]


def read_records(source: Source, options: CorpusOptions, advance: Advance) -> Records | None:
    """The records of a file, or None for plain text. Tables give only the columns that will be used."""
    kind = options.corpus_format or _FORMATS.get(streams.suffixes(source)[0], "text")
    if kind in ("parquet", "arrow"):
        return _table(source, kind, options, advance)
    chunks = streams.chunks(source, options.encoding, advance)
    if kind in _DELIMITERS:
        return _csv(source.name, streams.lines(source.name, chunks), _DELIMITERS[kind], options)
    return json_records(source.name, chunks) if kind == "json" else None


def missing_field(name: str, field: str, present: Iterable[str]) -> UserError:
    return UserError(
        f"{name} has no field {field!r}, only {str(list(present))[1:-1]:.300}. Name the right one with "
        "--text-field, --messages-field, or --source-field and --target-field."
    )


def _find_columns(header: list[str], options: CorpusOptions) -> list[str] | None:
    """The columns that hold the fields which the options name, or else the usual ones."""
    for fields in [options.named_fields] if options.named_fields else _USUAL_FIELDS:
        columns = [field if field in header else field.partition(".")[0] for field in fields]
        if set(columns) <= set(header):
            return list(dict.fromkeys(columns))
    return None


def _require_columns(name: str, header: list[str], options: CorpusOptions, hint: str = "") -> list[str]:
    columns = _find_columns(header, options)
    if columns is None:
        absent = next((field for field in options.named_fields if field not in header), "text")
        raise UserError(f"{missing_field(name, absent, header)}{hint}")
    for column in columns:
        if header.count(column) > 1:
            raise UserError(f"{name} has several columns named {column!r}. Rename all but one.")
    return columns


def _csv(name: str, lines: Iterable[str], delimiters: str, options: CorpusOptions) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), streams.RECORD_LIMIT))
    ended = (line + "\n" for line in lines)
    filled = ((number, line) for number, line in enumerate(ended, 1) if line.strip() and line[:4] != "sep=")
    first, top = next(filled, (0, ""))
    if not top:
        return
    dialect, header = _dialect(top, delimiters, options)
    _require_columns(
        name, header, options, " The first line is read as the header: remove any title above it."
    )
    rows, line = csv.reader(ended, strict=True, **dialect), first + 1
    try:
        for row in rows:
            if not any(map(str.strip, row)):
                if len(row) == len(header):
                    yield f"{name}:{line}", None
            elif len(row) < len(header) or any(row[len(header) :]):
                raise csv.Error(f"it has {len(row)} cells, and the header {len(header)}")
            else:
                yield f"{name}:{line}", dict(zip(header, row, strict=False))
            line = first + rows.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{name}:{line} is not a valid row ({error}). Mend it, or pass --no-quoting if the file's "
            "double quotes are plain text."
        ) from None


def _dialect(top: str, delimiters: str, options: CorpusOptions) -> tuple[dict[str, Any], list[str]]:
    """How the header line is written, and its names. Spreadsheets choose the delimiter by locale."""
    fields = {field.lower(): field for field in options.named_fields or sum(_USUAL_FIELDS, [])}
    readings = []
    for mark in [mark for mark in delimiters if mark in top] or ["\x1f"]:  # one column has no delimiter
        dialect: dict[str, Any] = {
            "delimiter": mark,
            "quoting": csv.QUOTE_MINIMAL if options.quoting else csv.QUOTE_NONE,
            "skipinitialspace": top.count(mark) == top.count(f"{mark} ") > 0,
        }
        header = [cell.strip() for cell in next(csv.reader([top], **dialect))]
        if not _find_columns(header, options):
            header = [fields.get(cell.lower(), cell) for cell in header]
        readings.append((dialect, header))
    return max(readings, key=lambda reading: bool(_find_columns(reading[1], options)))


def _table(source: Source, kind: str, options: CorpusOptions, advance: Advance) -> Records:
    with streams.open_bytes(source, advance) as file:
        numbers = itertools.count(1)
        for batch in (_parquet if kind == "parquet" else _arrow)(source, file, options):
            names = batch.schema.names
            for row in zip(*map(_values, batch.columns), strict=True):
                yield f"{source.name}#{next(numbers)}", dict(zip(names, row, strict=True))


def _parquet(source: Source, file: Any, options: CorpusOptions) -> Iterator[pa.RecordBatch]:
    table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    columns = _require_columns(source.name, table.schema_arrow.names, options)
    yield from table.iter_batches(256, columns=columns, use_threads=False)


def _arrow(source: Source, file: Any, options: CorpusOptions) -> Iterator[pa.RecordBatch]:
    compressed = bool(streams.suffixes(source)[1])
    if not compressed and file.peek(6).startswith(b"ARROW1"):
        reader = pa.ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        if not compressed:
            streams.require_end_marker(source, file)
        batches = reader = pa.ipc.open_stream(file)
    columns = _require_columns(source.name, reader.schema.names, options)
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
