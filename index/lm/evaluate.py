"""knn-lm eval."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from datastore.config import Location
from datastore.corpus.documents import pair_texts
from datastore.corpus.sources import find_sources, locations
from datastore.launch import run_on_ranks
from datastore.model import LoadedModel
from datastore.progress import progress, say
from datastore.ranks import Ranks
from datastore.reader import Store
from datastore.storage import require_new_file, split_file
from datastore.windows import OPENS, Span
from index.lm.augmented import Augmented
from index.lm.config import EvalOptions
from index.lm.mix import Plain
from index.lm.overlap import overlapping
from index.lm.report import Evaluation
from index.lm.scoring import Predictions, open_stored, read_span, with_stored_fields
from index.lm.translate import translation_scores

SCORES = ("base_log_prob", "knn_log_prob", "weight", "nearest_distance")
PIECE_BATCHES = 4


def evaluate(options: EvalOptions) -> Evaluation | None:
    """Score a corpus with and without the store. Under a launcher, only the main rank has a result."""
    with locations(options.corpus) as corpus:
        return run_on_ranks(_evaluate, replace(options, corpus=corpus))


def _evaluate(options: EvalOptions, ranks: Ranks) -> Evaluation | None:
    store = Store(options.store)
    options = with_stored_fields(options, store)
    sources = find_sources(cast(Sequence[str], options.corpus), options)
    pairs = list(pair_texts(sources, options)) if options.translate else []
    if options.per_token:
        require_new_file(options.per_token, "--per-token")
    loaded, searcher = open_stored(store, options, options, ranks.device)
    span = read_span(sources, loaded, store.settings, options)
    augmented = Augmented(loaded.model, searcher, options, [source.digest() for source in sources], ranks)
    began = time.perf_counter()
    scores = score_span(span, augmented, ranks)
    seconds = time.perf_counter() - began
    documents = np.cumsum(span.tokens["flags"] & OPENS, dtype=np.int64)[span.positions] - 1
    translation = {}
    if options.translate:
        count = int(documents[-1]) + 1  # --max-tokens may have ended the corpus early
        translation = translation_scores(pairs[:count], loaded, augmented, options.beams, ranks)
    if not ranks.is_main:
        return None
    leaked = overlapping(span.values, store.values)
    if options.per_token:
        columns = {"document": documents, "token_id": span.values, "in_store": leaked}
        _write_per_token(options.per_token, columns | dict(zip(SCORES, scores.T, strict=True)), loaded)
    result = Evaluation(
        tokens=len(scores),
        tokens_per_second=len(scores) / seconds,
        overlap=float(leaked.mean()),
        settings=_settings(augmented),
        **_measures(scores, *_text_size(span.values, documents, loaded)),
        **translation,
    )
    for warning in result.warnings():
        say(f"Warning: {warning}")
    return result


def score_span(span: Span, augmented: Augmented, ranks: Ranks) -> np.ndarray:
    """(rows, len(SCORES)) float32 on the main rank. The pieces are the same for any number of ranks."""
    # A rank that ran out of memory has smaller batches, and must still cut the same pieces.
    pieces = span.split(PIECE_BATCHES * ranks.from_main(lambda: augmented.scorer.extractor.batch_tokens))
    own = ranks.share(pieces)
    tokens = sum(len(piece.positions) for piece in own)
    with (
        augmented.searcher.shared_by(ranks),
        progress("Evaluating", tokens, "tokens", show=ranks.is_main) as bar,
    ):
        results = [_score_piece(piece, augmented, bar) for piece in own]
    gathered = ranks.gather(results)
    ordered = [gathered[n % ranks.count][n // ranks.count] for n in range(len(pieces) if gathered else 0)]
    return np.concatenate([np.empty((0, len(SCORES)), np.float32), *ordered])


def _score_piece(span: Span, augmented: Augmented, bar: Any) -> np.ndarray:
    scores = np.empty((len(span.positions), len(SCORES)), np.float32)

    def keep(batch: Predictions) -> None:
        evidence = augmented.retriever.evidence(batch.keys, batch.log_probs, batch.history)
        mixture, base = augmented.mixer(evidence), batch.base
        columns = [
            base,
            mixture.of_tokens(base, batch.values),
            mixture.weight,
            evidence.neighbours.distances[:, 0],
        ]
        scores[batch.rows] = torch.stack(columns, 1).cpu().numpy()
        bar.update(len(batch.rows))

    augmented.scorer.score(span, keep)
    return scores


def _text_size(values: np.ndarray, documents: np.ndarray, loaded: LoadedModel) -> tuple[int, int]:
    """The UTF-8 bytes and the words of the scored tokens."""
    parts = [part.tolist() for part in np.split(values, np.flatnonzero(np.diff(documents)) + 1)]
    texts = loaded.tokenizer.batch_decode(parts, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    return sum(len(text.encode()) for text in texts), sum(len(text.split()) for text in texts)


def _measures(scores: np.ndarray, size: int, words: int) -> dict[str, Any]:
    measures = {}
    for side, loss in zip(("base", "knn"), -scores[:, :2].sum(0, dtype=np.float64), strict=True):
        with np.errstate(over="ignore", divide="ignore"):
            measures[f"{side}_perplexity"] = float(np.exp(loss / len(scores)))
            measures[f"{side}_word_perplexity"] = float(np.exp(loss / words))
            measures[f"{side}_bits_per_byte"] = float(loss / size / math.log(2))
    return measures


def _settings(augmented: Augmented) -> dict[str, Any]:
    settings, mixer = augmented.store.settings, augmented.mixer
    mixing = {"mixing": "plain"} | vars(mixer) if isinstance(mixer, Plain) else {"mixing": "gate"}
    given = augmented.options.temperature is not None and augmented.options.weight is not None
    return (
        {"k": min(augmented.options.k, augmented.store.rows)}
        | mixing
        | {"tuned_on": None if given else augmented.tuned.tuning.source}
        | augmented.searcher.describe()
        | {"context": settings.windowing.context, "stride": settings.windowing.stride}
        | {"dtype": str(augmented.model.dtype).removeprefix("torch.")}
    )


def _write_per_token(location: Location, columns: dict[str, np.ndarray], loaded: LoadedModel) -> None:
    distinct, places = np.unique(columns["token_id"], return_inverse=True)
    texts = pa.array(loaded.tokenizer.batch_decode(distinct[:, None].tolist())).take(places)
    folder, name = split_file(location)
    with folder.staged(name) as file:
        pq.write_table(pa.table({"token": texts} | columns), file)
        folder.publish(file, name)
