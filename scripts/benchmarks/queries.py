"""Real queries for the search benchmarks."""

import numpy as np
import torch

from datastore import Store
from datastore.corpus.config import CorpusOptions
from datastore.corpus.sources import find_sources
from index.lm.config import StoredModelOptions
from index.lm.scoring import Scorer, load_stored_model, read_span
from scripts.benchmarks.usual import DEVICE

PIECE = 500


def held_out_queries(store: str, corpus: str, tokens: int) -> tuple[np.ndarray, ...]:
    """(n, d) keys of pieces spread over a corpus, their (n,) values, and those values' log-probabilities."""
    settings, reading = Store(store).settings, CorpusOptions()
    loaded = load_stored_model(settings, StoredModelOptions(), DEVICE)
    pieces = read_span(find_sources([corpus], reading), loaded, settings, reading).split(PIECE)
    scorer, count, found = Scorer(loaded.model, settings), max(1, tokens // PIECE), []
    for piece in pieces[:: max(1, len(pieces) // count)][:count]:
        scorer.score(piece, lambda batch: found.append((batch.keys.float(), batch.values, batch.base)))
    return tuple(torch.cat(column).cpu().numpy() for column in zip(*found, strict=True))
