"""The few things asked of a Hugging Face tokenizer, by the fastest route that gives its own answer."""

from typing import Any, NamedTuple

from datastore.errors import UserError


class Specials(NamedTuple):
    """The special tokens that a tokenizer puts around a text."""

    opening: list[int]
    closing: list[int]


def specials(tokenizer: Any, argument: str = "text") -> Specials:
    """Found by tokenising, since attributes such as `bos_token` are set whether they are used or not."""
    probe = {argument: "The first of many"}
    bare, whole = (tokenizer(**probe, add_special_tokens=add)["input_ids"] for add in (False, True))
    for start in range(len(whole) - len(bare) + 1):
        if bare and whole[start : start + len(bare)] == bare:
            return Specials(whole[:start], whole[start + len(bare) :])
    raise UserError("The model's tokenizer loses or alters text. Check that its files are with the model.")


class BareTokenizer:
    """Token ids with no special tokens added, no truncation and no padding. Threads may share it."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.is_fast = bool(getattr(tokenizer, "is_fast", False))

    @property
    def backend(self) -> Any:
        """The Rust tokenizer itself: a copy has its scores rounded, and breaks ties another way."""
        backend = self._tokenizer.backend_tokenizer
        if backend.truncation or backend.padding:  # left by whichever call came last
            backend.no_truncation()
            backend.no_padding()
        return backend

    def one(self, text: str) -> list[int]:
        return (
            self.backend.encode(text, add_special_tokens=False).ids if self.is_fast else self.many([text])[0]
        )

    def many(self, texts: list[str], argument: str = "text") -> list[list[int]]:
        """On all cores, if the tokenizer is a fast one. `argument` is text or text_target."""
        if self.is_fast:
            return [one.ids for one in self.backend.encode_batch_fast(texts, add_special_tokens=False)]
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return list(self._tokenizer(**{argument: texts}, **options)["input_ids"])
