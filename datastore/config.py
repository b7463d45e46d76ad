"""Options of the commands that make and read stores. Each is declared once; tyro makes the flags."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from tyro.conf import Positional

from datastore.corpus.config import Corpus, CorpusOptions
from datastore.errors import UserError, require_positive

if TYPE_CHECKING:
    Location = str | os.PathLike[str]
else:
    Location = str

Precision = Literal["auto", "float32", "bfloat16", "float16"]


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    dtype: Precision = "auto"
    """The precision the model runs in. auto is half precision where the hardware has it."""
    device_map: str | None = None
    """Spread one copy of a large model over the GPUs, such as 'auto'."""
    trust_remote_code: bool = False
    """Run Python code that comes with the model."""
    allow_pickle: bool = False
    """Load a model whose weights are a pickle (.bin) file."""


@dataclass(frozen=True, kw_only=True)
class RankOptions:
    workers: int | None = None
    """Processes to start, when no launcher did. Default: one per visible GPU, or one."""


@dataclass(frozen=True, kw_only=True)
class KeyOptions:
    """Which keys a store holds."""

    context: int | None = None
    """Tokens per window. Default: 1024, or the model's limit if lower."""
    stride: int | None = None
    """Tokens from one window to the next. Default: half the context."""
    layer: str | None = None
    """'final' for the final hidden state, or a module's path for its input. Default: the last MLP."""


@dataclass(frozen=True, kw_only=True)
class BuildOptions(RankOptions, LoadOptions, CorpusOptions, KeyOptions):
    """Run a model over a corpus, and store one key and value per token. Rerun it to resume."""

    corpus: Positional[Corpus]
    """Files, folders, globs or URLs."""
    out: Location
    """The store to make: a folder or an fsspec URL."""
    model: Location | None = None
    """A Hugging Face model or PEFT adapter, by name or folder. With --append, the store's by default."""
    gather: bool = False
    """Let only the main rank touch the store, for nodes with no shared storage."""
    shard_rows: int | None = None
    """The most rows in a shard. Default: up to 256 MB of rows."""
    batch_tokens: int | None = None
    """Tokens per forward pass. Default: chosen for the device."""
    append: bool = False
    """Add the corpus to a finished store."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "context", "stride", "workers", "shard_rows", "batch_tokens")
        if self.context and self.stride:
            check_windows(self.context, self.stride)
        if self.model is None and not self.append:
            raise UserError("No model is given. Pass --model with a Hugging Face name or a folder.")


def check_windows(context: int, stride: int) -> None:
    if context < 2:
        raise UserError(f"--context {context} leaves no room for a token and its successor. Give 2 or more.")
    if stride > context:
        raise UserError(
            f"--stride {stride} is above --context {context}, which would skip tokens. "
            f"Give a stride of at most {context}."
        )


@dataclass(frozen=True, kw_only=True)
class InspectOptions:
    """Describe a store, finished or not, and where the time of its build went."""

    store: Positional[Location]


@dataclass(frozen=True, kw_only=True)
class VerifyOptions:
    """Check every byte of a store against its checksums."""

    store: Positional[Location]
