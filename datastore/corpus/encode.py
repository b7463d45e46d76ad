"""Documents to blocks of tokens. Batches are tokenised in threads while the next ones are read."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from datastore.corpus import pieces
from datastore.corpus.config import CorpusOptions
from datastore.corpus.documents import Chat, Document, Pair, Text, Tokenised, not_a_pair, read_documents
from datastore.corpus.pieces import Piece
from datastore.corpus.sources import Source
from datastore.corpus.streams import Advance
from datastore.corpus.tokenizer import BareTokenizer, specials
from datastore.corpus.whole import Record, RecordTokenizer
from datastore.errors import UserError
from datastore.threads import ahead
from datastore.windows import TOKEN, Windowing, record_tokens_at, text_tokens_at

BATCH = 1 << 19
"""About how many characters, or given tokens, are tokenised at once."""


class Block(NamedTuple):
    tokens: np.ndarray
    """(n,) TOKEN. It may end in mid-document, and may be empty."""
    names: list[str]
    """One for each document that opens in this block."""
    skipped: int
    """Empty records, and long ones under --skip-long."""
    full: bool
    """Whether `max_tokens` stopped the reading here."""


class _Batch(NamedTuple):
    items: list[Any]
    """All of one type."""
    skipped: int = 0
    error: UserError | None = None
    """What is wrong with the record after these. It counts only if `max_tokens` lets the reading reach it."""


def opening_token(tokenizer: Any) -> int | None:
    """The BOS token that the tokenizer really opens a document with."""
    return next(iter(specials(tokenizer).opening), None)


class Encoder:
    def __init__(
        self, tokenizer: Any, windowing: Windowing, options: CorpusOptions, vocabulary_size: int
    ) -> None:
        self._windowing, self._options, self._vocabulary_size = windowing, options, vocabulary_size
        # A pair or chat of more characters cannot fit, and tokenising it to be sure could take gigabytes.
        self._whole_limit = max(1 << 20, 100 * windowing.context)
        self._bare = BareTokenizer(tokenizer)
        self._specials = specials(tokenizer)
        records = RecordTokenizer(tokenizer, self._bare, windowing, vocabulary_size)
        self._tokenisers: dict[type, Callable[[Any], list[Any]]] = {
            Piece: self._pieces,
            Pair: records.pairs,
            Chat: records.chats,
            Tokenised: records.tokenised,
        }
        # Each batch already spreads over the cores. A slow tokenizer switches modes, so it gets one thread.
        self._threads = 2 + (os.cpu_count() or 1) // 8 if self._bare.is_fast else 1

    def encode(
        self, sources: Sequence[Source], max_tokens: int | None = None, advance: Advance = lambda size: None
    ) -> Iterator[Block]:
        """The corpus in order. Running text is cut at `max_tokens`; whole records stop short of it."""
        room = np.iinfo(np.int64).max if max_tokens is None else max_tokens
        offset = 0  # into the document that the last block ended in
        batches = self._batches(read_documents(sources, self._options, advance))
        with closing(ahead(self._tokenise, batches, self._threads)) as results:
            for items, skipped, error in results:
                if items and isinstance(items[0], Record):
                    block = self._record_block(items, room)
                else:
                    block, offset = self._text_block(items, room, offset)
                self._check_vocabulary(block)
                room -= len(block.tokens)
                yield block._replace(skipped=block.skipped + skipped)
                if block.full:
                    return
                if error:
                    raise error

    def _batches(self, documents: Iterable[Document | None]) -> Iterator[_Batch]:
        items: list[Any] = []
        size = skipped = 0
        try:
            for document in documents:
                if document is None:
                    skipped += 1
                    continue
                for item, item_size in self._items(document):
                    if item_size > self._whole_limit and isinstance(item, Pair | Chat):
                        self._check_may_skip(item.name, f"{item_size:,} characters")
                        skipped += 1
                        continue
                    if items and (size >= BATCH or type(item) is not type(items[0])):
                        yield _Batch(items, skipped)
                        items, size, skipped = [], 0, 0
                    items.append(item)
                    size += item_size + 16  # so that tiny documents make no huge batch
        except UserError as error:
            yield _Batch(items, skipped, error)
        else:
            yield _Batch(items, skipped)

    def _items(self, document: Document) -> Iterable[tuple[Any, int]]:
        """What to tokenise of a document, with sizes."""
        if isinstance(document, Pair):
            return [(document, len(document.source) + len(document.target))]
        if isinstance(document, Tokenised):
            return [(document, len(document.ids) + len(document.labels))]
        if self._windowing.encoder_decoder:
            raise not_a_pair(document.name)
        if isinstance(document, Text):
            name, text = document
            if isinstance(text, str) and len(text) <= pieces.PIECE:
                return [(Piece(name, text), len(text))]
            chunks = [text] if isinstance(text, str) else text
            return ((piece, len(piece.text)) for piece in pieces.cut(name, chunks, self._bare.one))
        return [(document, len(str(document.messages)))]

    def _tokenise(self, batch: _Batch) -> _Batch:
        if not batch.items:
            return batch
        return batch._replace(items=self._tokenisers[type(batch.items[0])](batch.items))

    def _pieces(self, batch: list[Piece]) -> list[tuple[Piece, list[int]]]:
        opening, closing = self._specials
        results = []
        for piece, ids in zip(batch, self._bare.many([piece.text for piece in batch]), strict=True):
            ids = opening + ids if piece.overlap is None else piece.own(ids)
            results.append((piece, ids + closing if closing and piece.is_last else ids))
        return results

    def _text_block(self, items: list[tuple[Piece, list[int]]], room: int, offset: int) -> tuple[Block, int]:
        """The block, and how many tokens its last document has so far."""
        names, lengths, offsets, skipped = [], [], [], 0
        for piece, ids in items:
            if piece.overlap is None:
                offset = 0
            length = min(len(ids), room)
            if offset == 0 and length:
                names.append(piece.name)
            skipped += piece.is_last and not offset and not ids
            lengths.append(length)
            offsets.append(offset)
            offset, room = offset + length, room - length
            if not room:
                break
        flat = _flat((ids for _, ids in items), sum(lengths))
        tokens = text_tokens_at(flat, _positions(lengths, offsets), self._windowing)
        return Block(tokens, names, skipped, not room), offset

    def _record_block(self, records: list[Record], room: int) -> Block:
        kept, skipped, context = [], 0, self._windowing.context
        for record in records:
            if record.length > context:
                self._check_may_skip(record.name, f"{record.length:,} tokens")
            if not 0 < record.length <= context:
                skipped += 1
            elif len(record.ids) > room:
                room = 0
            else:
                kept.append(record)
                room -= len(record.ids)
            if not room:
                break
        if not kept:
            return Block(np.empty(0, TOKEN), [], skipped, not room)
        names, ids, labels, source_lengths = zip(*kept, strict=True)
        lengths = list(map(len, ids))
        flat_ids, flat_labels = _flat(ids, sum(lengths)), _flat(labels, sum(lengths))
        tokens = record_tokens_at(
            flat_ids, flat_labels, _positions(lengths), np.repeat(source_lengths, lengths)
        )
        return Block(tokens, list(names), skipped, not room)

    def _check_may_skip(self, name: str, length: str) -> None:
        if not self._options.skip_long:
            raise UserError(
                f"{name} is {length} long, too much for the context of {self._windowing.context:,} tokens, "
                "and records are never cut. Raise --context, shorten it, or pass --skip-long."
            )

    def _check_vocabulary(self, block: Block) -> None:
        if (largest := block.tokens["id"].max(initial=0)) >= self._vocabulary_size:
            raise UserError(
                f"The tokenizer gives the id {largest}, and the model's last is {self._vocabulary_size - 1}. "
                "Save the model with its own tokenizer, or resize its embeddings."
            )


def _flat(lists: Iterable[list[int]], count: int) -> np.ndarray:
    """(count,) int32: the first values of the lists, joined."""
    return np.fromiter(itertools.chain.from_iterable(lists), np.int32, count)


def _positions(lengths: list[int], offsets: list[int] | int = 0) -> np.ndarray:
    """(sum of lengths,) int64: counts up from each run's offset."""
    sizes = np.array(lengths, np.int64)
    return np.arange(sizes.sum()) + np.repeat(np.array(offsets, np.int64) - (sizes.cumsum() - sizes), sizes)
