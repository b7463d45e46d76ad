"""Options of the commands that mix a model with its neighbours."""

from dataclasses import dataclass

from tyro.conf import Positional

from datastore.config import LoadOptions, Location, RankOptions
from datastore.corpus.config import Corpus, CorpusOptions
from datastore.errors import UserError, require_positive
from index.config import IndexOptions, SearchOptions


@dataclass(frozen=True, kw_only=True)
class StoredModelOptions(LoadOptions):
    model: Location | None = None
    """Where the store's model is now, if it has moved. Its weights are checked."""


@dataclass(frozen=True, kw_only=True)
class MixOptions(SearchOptions):
    temperature: float | None = None
    """Mix by the plain kNN-LM formula, with this T. Default: the store's tuning."""
    weight: float | None = None
    """Mix by the plain kNN-LM formula, with this share λ for the neighbours. Default: the store's tuning."""

    def __post_init__(self) -> None:
        SearchOptions.__post_init__(self)
        require_positive(self, "temperature")
        if self.weight is not None and not 0 <= self.weight <= 1:
            raise UserError(f"--weight is {self.weight}, and it is a share. Give a number from 0 to 1.")


@dataclass(frozen=True, kw_only=True)
class BuildIndexOptions(StoredModelOptions, IndexOptions):
    """Index a store's keys, then tune the mixing on its own text. Rerun it to resume, or after an append."""

    tune: bool = True
    """Tune the mixing, which runs the model on a few thousand tokens."""


@dataclass(frozen=True, kw_only=True)
class EvalOptions(RankOptions, StoredModelOptions, CorpusOptions, MixOptions):
    """Measure perplexity on a corpus, with and without the store."""

    store: Positional[Location]
    corpus: Positional[Corpus]
    """Files, folders, globs or URLs."""
    translate: bool = False
    """Also translate each source, and report BLEU and chrF."""
    beams: int = 1
    """The beam width of --translate."""
    per_token: Location | None = None
    """Write each token's results to this Parquet file."""

    def __post_init__(self) -> None:
        MixOptions.__post_init__(self)
        CorpusOptions.__post_init__(self)
        require_positive(self, "workers", "beams")
        if self.translate and self.skip_long:
            raise UserError(
                "--translate cannot skip pairs, as BLEU would be of another test set. Drop --skip-long."
            )


@dataclass(frozen=True, kw_only=True)
class TuneOptions(StoredModelOptions, CorpusOptions, SearchOptions):
    """Fit how the model and its neighbours are mixed, and save that in the store."""

    store: Positional[Location]
    corpus: Positional[Corpus] = ()
    """Held-out text like the text to come. Default: the store's own text."""
    plot: Location | None = None
    """Draw perplexity over T and λ in this image file."""

    def __post_init__(self) -> None:
        SearchOptions.__post_init__(self)
        CorpusOptions.__post_init__(self)


@dataclass(frozen=True, kw_only=True)
class GenerateOptions(StoredModelOptions, MixOptions):
    """Continue a prompt, or translate it with an encoder-decoder."""

    store: Positional[Location]
    prompt: str
    max_new_tokens: int = 64
    beams: int = 1
    sample: bool = False
    """Draw each token at random, instead of taking the likeliest."""
    top_p: float = 1.0
    """Sample only from the likeliest tokens that make up this much probability."""
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "max_new_tokens", "beams")
        if self.top_p < 1 and not self.sample:
            raise UserError("--top-p applies only to sampling. Add --sample, or leave it out.")
        if not 0 < self.top_p <= 1:
            raise UserError(f"--top-p is {self.top_p}. Give a number above 0 and at most 1.")


@dataclass(frozen=True, kw_only=True)
class TargetsOptions(RankOptions, SearchOptions):
    """Write each row's kNN distribution, for training a memory decoder. Rerun it to resume."""

    store: Positional[Location]
    out: Location
    """The Arrow file to write."""
    temperature: float | None = None
    """Default: the store's tuned T."""

    def __post_init__(self) -> None:
        SearchOptions.__post_init__(self)
        require_positive(self, "workers", "temperature")
