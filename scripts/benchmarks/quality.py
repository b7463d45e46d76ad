"""Perplexity under each way of mixing, from one search of the test text. The store is not changed."""

import json
from dataclasses import asdict, dataclass
from typing import Any

import torch
import tyro

from datastore import Store
from datastore.config import Precision
from datastore.corpus.config import CorpusOptions
from datastore.corpus.sources import find_sources
from datastore.windows import Span
from index import Searcher
from index.lm.calibrate import corpus_excerpts
from index.lm.config import StoredModelOptions
from index.lm.evidence import Retriever
from index.lm.mix import Mixer, Plain
from index.lm.scoring import Predictions, Scorer, load_stored_model, read_span
from index.lm.tuning import load_tuning, tune_on
from scripts.benchmarks.usual import DEVICE


@dataclass(frozen=True)
class Options:
    store: tyro.conf.Positional[str]
    """Indexed and tuned by build-index."""
    test: tyro.conf.Positional[str]
    valid: str | None = None
    """Also tune on this corpus."""
    max_tokens: int | None = None
    """Of the test text."""
    dtype: Precision = "auto"


def run(options: Options) -> dict[str, Any]:
    store = Store(options.store)
    loaded = load_stored_model(store.settings, StoredModelOptions(dtype=options.dtype), DEVICE)
    scorer, retriever = Scorer(loaded.model, store.settings), Retriever(Searcher(store))

    def read(corpus: str, tokens: int | None) -> Span:
        reading = CorpusOptions(max_tokens=tokens)
        return read_span(find_sources([corpus], reading), loaded, store.settings, reading)

    own = load_tuning(retriever.searcher)
    assert own is not None, "run build-index first"
    mixers: dict[str, Mixer] = {"base": Plain(1, 0), "defaults": Plain(1, 0.25)}
    mixers |= {"fitted": own.mixer(plain=True), "tuned": own.mixer()}
    if options.valid:
        mixers["tuned_on_valid"] = tune_on(
            corpus_excerpts(read(options.valid, None)), scorer, retriever
        ).mixer()
    losses, test = dict.fromkeys(mixers, 0.0), read(options.test, options.max_tokens)

    def add(batch: Predictions) -> None:
        evidence = retriever.evidence(batch.keys, batch.log_probs, batch.history)
        for name, mixer in mixers.items():
            losses[name] -= float(mixer(evidence).of_tokens(batch.base, batch.values).sum())

    scorer.score(test, add)
    perplexities = {
        name: torch.tensor(loss / len(test.positions)).exp().item() for name, loss in losses.items()
    }
    return {"rows": store.rows, "tokens": len(test.positions), **perplexities, "tuning": asdict(own.tuning)}


if __name__ == "__main__":
    print(json.dumps(run(tyro.cli(Options))))
