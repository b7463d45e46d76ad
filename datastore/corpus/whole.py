"""Records that are one window each and are never cut: pairs, chats and tokenised records."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from datastore.corpus.chat import ChatTokenizer
from datastore.corpus.documents import Chat, Pair, Tokenised
from datastore.corpus.tokenizer import BareTokenizer, specials
from datastore.errors import UserError
from datastore.windows import IGNORED, Windowing


class Record(NamedTuple):
    name: str
    ids: list[int]
    labels: list[int]
    """Unshifted. The record ends with its last label, so it is empty if it has none."""
    source_length: int = 0
    """How many of the ids an encoder reads."""

    @property
    def length(self) -> int:
        """What must fit the context."""
        return max(self.source_length, len(self.ids) - self.source_length)


class RecordTokenizer:
    def __init__(
        self, tokenizer: Any, bare: BareTokenizer, windowing: Windowing, vocabulary_size: int
    ) -> None:
        self._tokenizer, self._bare, self._vocabulary_size = tokenizer, bare, vocabulary_size
        self._encoder_decoder = windowing.encoder_decoder
        self._chats = ChatTokenizer(tokenizer, bare)
        self._source = specials(tokenizer)
        self._target = specials(tokenizer, "text_target") if self._encoder_decoder else self._source

    def pairs(self, pairs: Sequence[Pair]) -> list[Record]:
        sources = self._bare.many([pair.source for pair in pairs])
        argument = "text_target" if self._encoder_decoder else "text"
        targets = self._bare.many([pair.target for pair in pairs], argument)
        (opening, middle), (target_opening, closing) = self._source, self._target
        if not self._encoder_decoder:
            middle, target_opening, closing = [], [], [self._eos()]
        records = []
        for pair, source, target in zip(pairs, sources, targets, strict=True):
            source, target = opening + source + middle, target_opening + target + closing
            labels = [IGNORED] * len(source) + target
            records.append(Record(pair.name, source + target, labels, len(source) * self._encoder_decoder))
        return records

    def chats(self, chats: Sequence[Chat]) -> list[Record]:
        return [
            _trimmed(chat.name, ids, np.where(answers, ids, IGNORED))
            for chat, (ids, answers) in zip(chats, self._chats.encode(chats), strict=True)
        ]

    def tokenised(self, records: Sequence[Tokenised]) -> list[Record]:
        return [self._tokenised(record) for record in records]

    def _tokenised(self, record: Tokenised) -> Record:
        name, ids, labels, mask = record
        if (
            mask is not None
            and len(mask) != len(ids)
            or not self._encoder_decoder
            and len(labels) != len(ids)
        ):
            raise UserError(
                f"{name} has input_ids, labels or attention_mask of different lengths. "
                "Give one label for each id, unshifted, with -100 where no row is wanted."
            )
        if mask is not None:
            ids, labels = ids[mask != 0], labels if self._encoder_decoder else labels[mask != 0]
        for values in (ids, labels[labels != IGNORED]):
            if len(outside := values[(values < 0) | (values >= self._vocabulary_size)]):
                raise UserError(
                    f"{name} holds the token id {outside[0]}, outside the model's {self._vocabulary_size:,}. "
                    "Tokenise it with this model's tokenizer."
                )
        if not self._encoder_decoder or not len(ids):
            return _trimmed(name, ids, labels[: len(ids)])
        target = np.where(labels == IGNORED, self._tokenizer.pad_token_id or 0, labels)
        return _trimmed(name, np.append(ids, target), np.append(np.full(len(ids), IGNORED), labels), len(ids))

    def _eos(self) -> int:
        if self._tokenizer.eos_token_id is None:
            raise UserError("The tokenizer has no EOS token to close a target with. Set its eos_token.")
        return int(self._tokenizer.eos_token_id)


def _trimmed(name: str, ids: np.ndarray, labels: np.ndarray, source_length: int = 0) -> Record:
    """The record up to its last label. A label on the first token has no key, and does not count."""
    labelled = np.flatnonzero(labels[1:] != IGNORED)
    if not len(labelled):
        return Record(name, [], [])
    end = labelled[-1] + 2
    return Record(name, ids[:end].tolist(), labels[:end].tolist(), source_length)
