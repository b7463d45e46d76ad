"""The options that say how to read a corpus. Every command that reads one takes them all."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from datastore.errors import UserError, require_positive

if TYPE_CHECKING:
    # Python callers may also pass one location, or an iterable of documents.
    Corpus = str | os.PathLike[str] | Iterable[Any]
else:
    Corpus = tuple[str, ...]

Format = Literal["text", "json", "csv", "tsv", "parquet", "arrow"]


@dataclass(frozen=True, kw_only=True)
class CorpusOptions:
    text_field: str | None = None
    """The field of each record that holds its text. Default: text. Dots reach into nested fields."""
    source_field: str | None = None
    """The field that holds the source or prompt of a pair."""
    target_field: str | None = None
    """The field that holds the target or completion of a pair. Only its tokens become rows."""
    source_prefix: str = ""
    """Text put before every source, such as T5's task prefix."""
    messages_field: str | None = None
    """The field that holds the messages of a chat. Only the assistant's answers become rows."""
    parallel: bool = False
    """The corpus is a source file, then a target file, whose lines are pairs."""
    skip_long: bool = False
    """Skip and count the pairs, chats and tokenised records that are longer than the context."""
    split: Literal["line", "paragraph"] | None = None
    """Make each line or paragraph a document of its own."""
    max_tokens: int | None = None
    """Use only this many tokens from the start of the corpus."""
    dataset_config: str | None = None
    """The configuration of a Hugging Face dataset."""
    dataset_split: str | None = None
    """The split of a Hugging Face dataset, given by name or saved to disk."""
    corpus_format: Format | None = None
    """Read every file in this format. Default: by its suffix, and as text if that is unknown."""
    encoding: str = "utf-8-sig"
    """The encoding of text, JSON and CSV files. The default is UTF-8, with or without a byte-order mark."""
    quoting: bool = True
    """Whether double quotes enclose cells in CSV and TSV files. Without it they are plain text."""

    @property
    def named_fields(self) -> list[str]:
        given = (self.text_field, self.messages_field, self.source_field, self.target_field)
        return [field for field in given if field]

    def __post_init__(self) -> None:
        require_positive(self, "max_tokens")
        if (self.source_field is None) != (self.target_field is None):
            raise UserError("A pair has two fields. Give both --source-field and --target-field.")
        kinds = {
            "--text-field": self.text_field,
            "--source-field": self.source_field,
            "--messages-field": self.messages_field,
            "--parallel": self.parallel,
        }
        if len(given := [flag for flag, value in kinds.items() if value]) > 1:
            raise UserError(f"{' and '.join(given)} describe different kinds of corpus. Give only one.")
        if self.split and given not in ([], ["--text-field"]):
            raise UserError(f"--split cuts running text, and {given[0]} reads whole records. Give only one.")
        try:
            "".encode(self.encoding)
        except LookupError:
            raise UserError(f"--encoding {self.encoding} is unknown. Give one such as cp1252.") from None
