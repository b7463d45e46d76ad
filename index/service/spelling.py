"""Turn tokens into text one at a time, so that the pieces join to the whole."""

from collections.abc import Sequence
from typing import Any

# Past this many tokens without a whole character, the bytes are taken to be broken.
MOST_HELD = 32


class Speller:
    """A token's text depends on the one before, and a character may take several tokens."""

    def __init__(self, tokenizer: Any, before: Sequence[int] = (), specials: bool = False) -> None:
        self._tokenizer, self._specials = tokenizer, specials
        self._context, self._held = list(before), list[int]()
        self._known = len(self._decode(self._context))

    def peek(self, *tokens: int) -> str:
        """The text that the tokens would add."""
        return self._decode([*self._context, *self._held, *tokens])[self._known :]

    def add(self, token: int, last: bool = False) -> str:
        """The text that the token adds: none while a character is unfinished."""
        self._held.append(token)
        text = self.peek()
        if text.endswith("\ufffd") and not last and len(self._held) < MOST_HELD:
            return ""
        if text:
            self._context, self._known = self._held, len(self._decode(self._held))
        self._held = []
        return text

    def _decode(self, ids: list[int]) -> str:
        text: str = self._tokenizer.decode(
            ids, skip_special_tokens=not self._specials, clean_up_tokenization_spaces=False
        )
        return text


def spell(tokenizer: Any, ids: Sequence[int], before: Sequence[int] = ()) -> list[str]:
    """Each token's text, special ones included."""
    speller = Speller(tokenizer, before, specials=True)
    return [speller.add(token, place == len(ids)) for place, token in enumerate(ids, 1)]
