"""The options that say how to read a corpus. Every command that reads one takes them all."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from datastore.errors import require_positive

if TYPE_CHECKING:
    # Python callers may also pass one location, or an iterable of documents.
    Corpus = str | os.PathLike[str] | Iterable[Any]
else:
    Corpus = tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class CorpusOptions:
    text_field: str | None = None
    """The field of each record that holds its text. Default: text."""
    source_field: str | None = None
    """The field that holds the source or prompt of a pair."""
    target_field: str | None = None
    """The field that holds the target or completion of a pair. Only its tokens become rows."""
    source_prefix: str = ""
    """Text put before every source, such as T5's task prefix."""
    split: Literal["line", "paragraph"] | None = None
    """Make each line or paragraph a document of its own."""
    max_tokens: int | None = None
    """Use only this many tokens from the start of the corpus."""

    def __post_init__(self) -> None:
        require_positive(self, "max_tokens")
