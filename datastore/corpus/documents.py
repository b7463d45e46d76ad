"""What a record means: running text, a pair, a chat, or tokens. No tokenizer is involved yet."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from datastore.corpus import streams
from datastore.corpus.config import CorpusOptions
from datastore.corpus.formats import missing_field, read_records
from datastore.corpus.sources import Source
from datastore.corpus.streams import Advance
from datastore.errors import UserError


class Text(NamedTuple):
    name: str
    text: str | Iterator[str]
    """A long file comes in chunks, which must be used up before the next document is read."""


class Pair(NamedTuple):
    name: str
    source: str
    """With its prefix."""
    target: str


class Chat(NamedTuple):
    name: str
    messages: list[dict[str, Any]]


class Tokenised(NamedTuple):
    name: str
    ids: np.ndarray
    labels: np.ndarray
    mask: np.ndarray | None


Document = Text | Pair | Chat | Tokenised


def read_documents(
    sources: Sequence[Source], options: CorpusOptions, advance: Advance = lambda size: None
) -> Iterator[Document | None]:
    """The documents in corpus order, with None for each empty one. `advance` is told the bytes read."""
    for source in sources:
        left = source.size

        def count(size: int) -> None:
            nonlocal left
            size = min(size, left)
            left -= size
            advance(size)

        yield from _documents(source, options, count)
        count(left)  # such as the columns that were not read


def pair_texts(sources: Sequence[Source], options: CorpusOptions) -> Iterator[tuple[str, str]]:
    """Each pair's prefixed source and its target. Empty pairs are left out."""
    for document in filter(None, read_documents(sources, options)):
        if not isinstance(document, Pair):
            raise not_a_pair(document.name)
        yield document.source, document.target


def not_a_pair(name: str) -> UserError:
    return UserError(
        f"{name} is not a pair of source and target, which translation and encoder-decoder models need. "
        "Give --source-field and --target-field, or two text files with --parallel."
    )


def _documents(source: Source, options: CorpusOptions, advance: Advance) -> Iterator[Document | None]:
    records = read_records(source, options, advance)
    if source.target:
        if records:
            raise UserError(f"--parallel reads text files. For {source.name}, name the two fields instead.")
        yield from _parallel(source, source.target, options, advance)
    elif records:
        for name, record in records:
            document = _interpret(name, record, options)
            if options.split and document:
                yield from _split_record(document, options.split)
            else:
                yield document
    elif options.source_field or options.messages_field:
        raise UserError(
            f"{source.name} is plain text, which has no fields. Leave it out, or use --parallel for two "
            "files of source and target lines, or give its --corpus-format."
        )
    elif options.split:
        chunks = streams.chunks(source, options.encoding, advance)
        yield from _split(source.name, streams.lines(source.name, chunks), options.split)
    else:
        yield _whole_file(source.name, streams.chunks(source, options.encoding, advance))


def _whole_file(name: str, chunks: Iterator[str]) -> Text | None:
    seen = []
    for chunk in chunks:
        seen.append(chunk)
        if not chunk.isspace():
            return Text(name, itertools.chain(seen, chunks))
    return None


def _split_record(document: Document, split: str) -> Iterator[Text | None]:
    if not (isinstance(document, Text) and isinstance(document.text, str)):
        raise UserError(f"--split cuts running text, and {document.name} holds none. Leave the option out.")
    return _split(document.name, streams.lines(document.name, [document.text.replace("\r\n", "\n")]), split)


def _split(name: str, lines: Iterable[str], split: str) -> Iterator[Text | None]:
    if split == "line":
        for number, line in enumerate(lines, 1):
            yield Text(f"{name}:{number}", line) if line.strip() else None
        return
    paragraph: list[str] = []
    size = 0
    for number, line in enumerate(itertools.chain(lines, [""]), 1):
        if line.strip():
            paragraph.append(line)
            size += len(line)
            streams.check_size(f"{name}:{number + 1 - len(paragraph)}", size)
        elif paragraph:
            yield Text(f"{name}:{number - len(paragraph)}", "\n".join(paragraph))
            paragraph, size = [], 0


def _parallel(
    source: Source, target: Source, options: CorpusOptions, advance: Advance
) -> Iterator[Pair | None]:
    # Only line feeds count, as for `wc -l`: a stray carriage return must not shift one side.
    sides = [
        streams.lines(file.name, streams.chunks(file, options.encoding, advance, newline="\n"))
        for file in (source, target)
    ]
    for number, (left, right) in enumerate(itertools.zip_longest(*sides), 1):
        if (left is None or right is None) and (left or right or "").strip():
            short, long = (source, target) if left is None else (target, source)
            raise UserError(
                f"{short.name} ends before line {number} of {long.name}, so their lines do not pair up. "
                "Give two files with the same number of lines."
            )
        yield _pair(f"{source.name}:{number}", (left or "").rstrip("\r"), (right or "").rstrip("\r"), options)


def _interpret(name: str, record: Any, options: CorpusOptions) -> Document | None:
    """Read the fields that the options name, or else the usual ones."""
    if record is None or record == {}:
        return None
    if isinstance(record, str) and not (options.source_field or options.messages_field):
        return _text(name, record)
    if not isinstance(record, dict):
        raise UserError(f"{name} is {record!r:.60}, not a record with named fields. Mend or remove it.")
    if options.text_field:
        return _text(name, _field(name, record, options.text_field))
    if options.messages_field:
        return _chat(name, _field(name, record, options.messages_field))
    if options.source_field and options.target_field:
        source, target = (_field(name, record, key) for key in (options.source_field, options.target_field))
        return _pair(name, source, target, options)
    if "input_ids" in record and "labels" in record:
        return _tokenised(name, record)
    if "text" in record:
        return _text(name, record["text"])
    if "messages" in record:
        return _chat(name, record["messages"])
    if "prompt" in record and "completion" in record:
        return _pair(name, record["prompt"], record["completion"], options)
    raise missing_field(name, "text", record)


def _field(name: str, record: dict[str, Any], path: str) -> Any:
    if path in record:
        return record[path]
    outer, _, inner = path.partition(".")
    if outer in record and record[outer] is None:
        return None
    if not isinstance(record.get(outer), dict):
        raise missing_field(name, path, record)
    return _field(name, record[outer], inner)


def _string(name: str, value: Any) -> str:
    if isinstance(value, str):
        return streams.checked_text(name, value)
    if value is None or isinstance(value, float) and np.isnan(value):  # pandas writes null as NaN
        return ""
    raise UserError(f"{name} has {value!r:.60} where text should be. Name another field, or mend the record.")


def _text(name: str, value: Any) -> Text | None:
    text = _string(name, value)
    return Text(name, text) if text.strip() else None


def _pair(name: str, source: Any, target: Any, options: CorpusOptions) -> Pair | None:
    source, target = _string(name, source), _string(name, target)
    return Pair(name, options.source_prefix + source, target) if source.strip() and target.strip() else None


def _chat(name: str, messages: Any) -> Chat | None:
    if messages is None:
        return None
    if not isinstance(messages, list) or not all(isinstance(m, dict) and "role" in m for m in messages):
        raise UserError(f'{name} is not a chat. Give a list of {{"role": ..., "content": ...}} messages.')
    # A table gives each message the fields of all the others, as nulls, which templates take for values.
    messages = [{"content": ""} | {k: v for k, v in m.items() if v is not None} for m in messages]
    return Chat(name, messages) if any(m.get("role") == "assistant" for m in messages) else None


def _tokenised(name: str, record: dict[str, Any]) -> Tokenised | None:
    def integers(field: str) -> np.ndarray:
        try:
            array = np.asarray(record[field])
            if array.ndim == 1 and (array.dtype.kind in "iub" or not array.size):
                return array.astype(np.int64, copy=False)
        except ValueError:
            pass
        raise UserError(f"{name} has {field} that are not a list of integers. Mend it, or give --text-field.")

    if record["input_ids"] is None or record["labels"] is None:
        return None
    mask = None if record.get("attention_mask") is None else integers("attention_mask")
    return Tokenised(name, integers("input_ids"), integers("labels"), mask)
