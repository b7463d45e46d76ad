"""Write corpus files, and read them back as plain values."""

import json

import fsspec
import numpy as np

from datastore.corpus.config import CorpusOptions
from datastore.corpus.documents import read_documents
from datastore.corpus.encode import Block, Encoder
from datastore.corpus.sources import find_sources
from datastore.windows import OPENS, Windowing

WINDOWING = Windowing(128, 64)


def write(path, content):
    """Compressed as its suffix says. A list becomes JSON Lines."""
    if isinstance(content, list):
        content = "".join(json.dumps(record) + "\n" for record in content)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        compress = fsspec.compression.compr[
            fsspec.utils.infer_compression(path.name.replace(".zstd", ".zst"))
        ]
        with compress(file, mode="wb") as out:
            out.write(content.encode() if isinstance(content, str) else content)
    return path


def documents(*places, **options):
    options = CorpusOptions(**options)
    return read_documents(find_sources(list(map(str, places)), options), options)


def texts(*places, **options):
    return [document and "".join(document.text) for document in documents(*places, **options)]


def encode(tokenizer, *places, windowing=WINDOWING, max_tokens=None, **options):
    """All the blocks of a corpus as one."""
    options = CorpusOptions(**options)
    encoder = Encoder(tokenizer, windowing, options, len(tokenizer))
    tokens, names, skipped, full = zip(
        *encoder.encode(find_sources(list(map(str, places)), options), max_tokens), strict=True
    )
    assert not any(full[:-1])
    return Block(np.concatenate(tokens), sum(names, []), sum(skipped), full[-1])


def by_document(block, field="id"):
    opens = np.flatnonzero(block.tokens["flags"] & OPENS)
    assert len(opens) == len(block.names)
    return [part.tolist() for part in np.split(block.tokens[field], opens)[1:]]
