"""Chats through the tokenizer's template, and which of their tokens are the assistant's answers."""

import bisect
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from datastore.corpus.documents import Chat
from datastore.corpus.streams import checked_text
from datastore.corpus.tokenizer import BareTokenizer
from datastore.errors import UserError

_MARK = "\ue000answer\ue001"
_GENERATION_BLOCK = re.compile(r"\{%-?\s*generation\s*-?%\}")

Spans = list[tuple[int, int]]


class ChatTokenizer:
    def __init__(self, tokenizer: Any, bare: BareTokenizer) -> None:
        self._tokenizer, self._bare = tokenizer, bare

    @functools.cached_property
    def _end_of_turn(self) -> re.Pattern[str]:
        """Matches the special token that closes an answer, or else nothing."""
        added = (token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special)
        specials = sorted({*self._tokenizer.all_special_tokens, *added}, key=len, reverse=True)
        return re.compile("|".join([*(rf"\s*{re.escape(token)}" for token in specials), ""]))

    def encode(self, chats: Sequence[Chat]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each chat, (n,) token ids, and (n,) bool for the tokens of its answers."""
        if not self._tokenizer.chat_template:
            raise UserError(
                f"{chats[0].name} is a chat, and the model's tokenizer has no chat template. "
                "Use a chat model, or give --source-field and --target-field."
            )
        template = self._tokenizer.get_chat_template()
        marks_answers = bool(_GENERATION_BLOCK.search(template))
        texts, spans = [], []
        for chat in chats:
            text, marked = self._render(chat.name, chat.messages, template, marks_answers)
            texts.append(text)
            spans.append(marked if marks_answers else list(self._find_answers(chat, text, template)))
        for token_ids, token_spans in self._locate(texts, spans):
            ids = np.array(token_ids, np.int64)
            answers = np.zeros(len(ids), bool)
            for start, stop in token_spans:
                answers[start:stop] = True
            yield ids, answers

    def _render(
        self, name: str, messages: list[Any], template: str, marked: bool = False
    ) -> tuple[str, Spans]:
        """The text, and the characters that the template's generation blocks cover."""
        # What apply_chat_template calls. That gives the spans only as tokens, one chat at a time.
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            (text,), spans = render_jinja_template(
                conversations=[messages],
                chat_template=template,
                return_assistant_tokens_mask=marked,
                **self._tokenizer.special_tokens_map,
            )
        except Exception as error:  # a template may raise anything
            raise UserError(
                f"The model's chat template refuses {name}: {error}. Mend or remove it."
            ) from error
        return checked_text(name, text), spans[0] if marked else []

    def _find_answers(self, chat: Chat, text: str, template: str) -> Iterator[tuple[int, int]]:
        """An answer is the part of the text that changes when its message is replaced.

        Unlike rendering ever longer prefixes, this holds for templates that treat the last turn specially.
        """
        for turn, message in enumerate(chat.messages):
            if message.get("role") == "assistant":
                messages = list(chat.messages)
                messages[turn] = {"role": "assistant", "content": _MARK}
                before, found, after = self._render(chat.name, messages, template)[0].partition(_MARK)
                if not found:
                    raise UserError(
                        f"The chat template leaves out an answer of {chat.name}. Check its roles."
                    )
                start, stop = _shared(text, before), len(text) - _shared(text[::-1], after[::-1])
                if start < stop and (closing := self._end_of_turn.match(text, stop)):
                    yield start, closing.end()

    def _locate(self, texts: list[str], spans: list[Spans]) -> Iterator[tuple[list[int], Spans]]:
        """Each text's tokens, with its spans of characters turned into the tokens that they touch."""
        if self._bare.is_fast:
            encodings = self._bare.backend.encode_batch(texts, add_special_tokens=False)
            for encoding, own in zip(encodings, spans, strict=True):
                offsets = encoding.offsets
                yield encoding.ids, [_touched(offsets, start, stop) for start, stop in own]
            return
        for text, own in zip(texts, spans, strict=True):  # a slow tokenizer gives no offsets
            ids, one = self._bare.one(text), self._bare.one
            yield ids, [(_shared(ids, one(text[:start])), len(one(text[:stop]))) for start, stop in own]


def _touched(offsets: Spans, start: int, stop: int) -> tuple[int, int]:
    first = bisect.bisect_right(offsets, start, key=lambda offset: offset[1])
    return first, bisect.bisect_left(offsets, stop, key=lambda offset: offset[0])


def _shared(left: Sequence[Any], right: Sequence[Any]) -> int:
    """The length of the common prefix."""
    lengths = range(1, min(len(left), len(right)) + 1)
    return bisect.bisect_left(lengths, True, key=lambda length: left[:length] != right[:length])
