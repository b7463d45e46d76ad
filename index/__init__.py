"""Index and search datastores, and use them as a kNN-LM."""

from typing import TYPE_CHECKING

from datastore.lazy import lazy_names
from index.config import SearchOptions
from index.lm.config import (
    BuildIndexOptions,
    EvalOptions,
    GenerateOptions,
    MixOptions,
    TargetsOptions,
    TuneOptions,
)
from index.service.config import ServeOptions

if TYPE_CHECKING:
    from index.calibrated import build_index
    from index.lm.evaluate import evaluate
    from index.lm.generate import generate
    from index.lm.model import KnnLM
    from index.lm.targets import write_targets
    from index.lm.tune import tune
    from index.search import Searcher
    from index.service.serve import serve
else:
    __getattr__ = lazy_names(
        __name__,
        {
            "calibrated": ["build_index"],
            "lm.evaluate": ["evaluate"],
            "lm.generate": ["generate"],
            "lm.model": ["KnnLM"],
            "lm.targets": ["write_targets"],
            "lm.tune": ["tune"],
            "search": ["Searcher"],
            "service.serve": ["serve"],
        },
    )

__all__ = [
    "BuildIndexOptions",
    "EvalOptions",
    "GenerateOptions",
    "KnnLM",
    "MixOptions",
    "SearchOptions",
    "Searcher",
    "ServeOptions",
    "TargetsOptions",
    "TuneOptions",
    "build_index",
    "evaluate",
    "generate",
    "serve",
    "tune",
    "write_targets",
]
