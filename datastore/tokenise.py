"""Tokenise a corpus into a store, a part at a time, keeping the parts that an earlier run finished."""

import json
import time
from collections.abc import Iterable, Iterator
from dataclasses import fields

import numpy as np
import pyarrow as pa
import xxhash

from datastore import records
from datastore.checksums import checksum
from datastore.corpus.config import CorpusOptions
from datastore.corpus.encode import Block, Encoder
from datastore.corpus.sources import Source
from datastore.errors import UserError
from datastore.manifest import Settings
from datastore.model import LoadedModel
from datastore.plan import Origin, Part, corpus_folder
from datastore.progress import progress
from datastore.storage import Folder
from datastore.windows import IGNORED, OPENS

# Smaller files share a part: publishing one each would take longer than tokenising them.
PART_BYTES = 1 << 20
DOCUMENTS = pa.schema([("position", pa.int64()), ("row", pa.int64()), ("name", pa.string())])


def describe_origin(sources: list[Source], options: CorpusOptions) -> Origin:
    given = {
        f.name: getattr(options, f.name)
        for f in fields(CorpusOptions)
        if getattr(options, f.name) != f.default
    }
    files, digests = [source.name for source in sources], [source.digest() for source in sources]
    return Origin(files, digests, json.loads(json.dumps(given, default=str)))


def tokenise(
    folder: Folder,
    number: int,
    sources: list[Source],
    origin: Origin,
    loaded: LoadedModel,
    settings: Settings,
    options: CorpusOptions,
) -> list[Part]:
    encoder = Encoder(loaded.tokenizer, settings.windowing, options, loaded.vocabulary_size)
    parts: list[Part] = []
    with progress("Tokenising", sum(source.size for source in sources), "B") as bar:
        for group in _group(sources):
            budget = options.max_tokens and options.max_tokens - sum(part.tokens for part in parts)
            if budget == 0 or (parts and parts[-1].full):
                break
            # All that decides the tokens is in the name, so a finished part is found again, and no other.
            recipe = (origin.digests[group], origin.options, budget, settings.windowing, settings.fingerprint)
            name = (
                f"{corpus_folder(number)}/{len(parts):06d}-{xxhash.xxh3_64_hexdigest(repr(recipe).encode())}"
            )
            if part := records.load(folder, f"{name}.json", Part):
                bar.update(sum(source.size for source in sources[group]))
            parts.append(
                part or _write_part(folder, name, encoder.encode(sources[group], budget, bar.update))
            )
    require_rows(sum(part.rows for part in parts), sources)
    return parts


def require_rows(rows: int, sources: list[Source]) -> None:
    if not rows:
        raise UserError(
            f"The corpus ({', '.join(source.name for source in sources[:3])}) is empty: it has no token to "
            "predict. Give documents of two tokens or more, and check the field options and --max-tokens."
        )


def _group(sources: list[Source]) -> Iterator[slice]:
    start, size = 0, 0
    for stop, source in enumerate(sources, 1):
        size += source.size
        if size >= PART_BYTES or stop == len(sources):
            yield slice(start, stop)
            start, size = stop, 0


def _write_part(folder: Folder, name: str, blocks: Iterable[Block]) -> Part:
    began = time.perf_counter()
    tokens = rows = documents = skipped = 0
    full = False
    with folder.staged(name) as token_file, folder.staged(name) as document_file:
        with token_file.open("wb") as sink, pa.ipc.new_stream(str(document_file), DOCUMENTS) as table:
            for block in blocks:
                rows_before = np.append(0, np.cumsum(block.tokens["label"] != IGNORED))
                opens = np.flatnonzero(block.tokens["flags"] & OPENS)
                table.write_batch(
                    pa.record_batch([tokens + opens, rows + rows_before[opens], block.names], DOCUMENTS)
                )
                sink.write(block.tokens.tobytes())
                tokens, rows = tokens + len(block.tokens), rows + int(rows_before[-1])
                documents, skipped, full = documents + len(opens), skipped + block.skipped, block.full
        files = {f"{name}.tokens": token_file, f"{name}.documents.arrow": document_file}
        checksums = {path: checksum(file) for path, file in files.items()}
        for path, file in files.items():
            folder.publish(file, path)
    part = Part(name, tokens, rows, documents, skipped, full, checksums, time.perf_counter() - began)
    records.save(folder, f"{name}.json", part)
    return part
