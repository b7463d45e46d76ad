"""/v1/score and /v1/neighbors: text is read through the store's own windows, as eval reads it."""

import math
import statistics
from collections.abc import Generator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from datastore.corpus.tokenizer import specials
from datastore.errors import UserError
from datastore.windows import Span, record_tokens, text_tokens
from index.lm.mix import Mixture
from index.lm.scoring import Predictions
from index.service import metrics
from index.service.choice import IMPOSSIBLE, likeliest
from index.service.errors import Refusal
from index.service.schemas import (
    Candidate,
    Neighbor,
    Neighbors,
    NeighborsRequest,
    Score,
    ScoredToken,
    ScoreRequest,
)
from index.service.spelling import Speller, spell
from index.service.stores import Retrieval, Served
from index.service.worker import Ticket, Work

CANDIDATES = 5
DEFAULT_LIMIT = 10


class Scored(NamedTuple):
    base: float
    knn: float
    weight: float
    top: list[tuple[int, float]]


def score(request: ScoreRequest, retrieval: Retrieval, most_tokens: int, ticket: Ticket) -> Work:
    served = retrieval.served
    source, ids = _source(request, served), _ids(request, served, closed=True)
    require_size(len(source) + len(ids), most_tokens)
    rows = yield from score_tokens(_lay_out(source, ids, served), retrieval)
    texts = spell(served.loaded.tokenizer, ids)
    tokens = [ScoredToken(token=text, token_id=token) for text, token in zip(texts, ids, strict=True)]
    for token, row in zip(reversed(tokens), reversed(rows), strict=False):
        token.base_log_prob, token.knn_log_prob, token.weight = row.base, row.knn, row.weight
    base, knn = _perplexity([row.base for row in rows]), _perplexity([row.knn for row in rows])
    ticket.send(Score(model=served.name, tokens=tokens, base_perplexity=base, knn_perplexity=knn))


def score_tokens(
    tokens: np.ndarray, retrieval: Retrieval, top: int = 0
) -> Generator[None, None, list[Scored]]:
    """The scores of the values among (n,) TOKEN, with each one's `top` rivals. It pauses between batches."""
    scorer, span = retrieval.served.augmented.scorer, Span.of(tokens)
    rows: dict[int, Scored] = {}
    values = span.values.tolist()

    def keep(batch: Predictions) -> None:
        _, mixture = retrieval.mix(batch.keys, batch.log_probs, batch.history)
        columns = torch.stack([batch.base, mixture.of_tokens(batch.base, batch.values), mixture.weight], 1)
        best = likeliest(mixture.of_vocabulary(batch.log_probs) if top else batch.log_probs, top)
        for row, (base, knn, weight), rivals in zip(
            batch.rows, columns.clamp(min=IMPOSSIBLE).tolist(), best, strict=True
        ):
            # Rounding must not rank a token below itself: clients compare the two to see if it is the best.
            rows[first + row] = Scored(base, dict(rivals).get(values[first + row], knn), weight, rivals)

    for piece in span.split(scorer.extractor.batch_tokens) if len(span.positions) else []:
        yield None
        first = len(rows)
        scorer.score(piece, keep)
        metrics.SCORED.inc(len(piece.positions))
    return [rows[row] for row in range(len(rows))]


def neighbors(request: NeighborsRequest, retrieval: Retrieval, most_tokens: int, ticket: Ticket) -> Work:
    served = retrieval.served
    source, ids = _source(request, served), _ids(request, served, closed=False)
    require_size(len(source) + len(ids), most_tokens)
    wanted = [] if request.next_token is None else require_known([request.next_token], served, "next_token")
    if not (source or ids):
        raise UserError("The text is empty, so there is nothing to search for. Give one token or more.")
    yield None

    def describe(batch: Predictions) -> None:
        evidence, mixture = retrieval.mix(batch.keys, batch.log_probs, batch.history)
        distances, rows, values = (part[0].tolist() for part in evidence.neighbours)
        shares, speller = mixture.shares[0].tolist(), Speller(served.loaded.tokenizer, ids, specials=True)
        ranks = [rank for rank, row in enumerate(rows) if row >= 0]
        if request.order == "share":
            ranks.sort(key=lambda rank: -shares[rank])
        found = [
            _neighbor(served, rows[rank], values[rank], distances[rank], shares[rank])
            for rank in ranks[: request.limit or request.k or DEFAULT_LIMIT]
        ]
        candidates = _candidates(batch.log_probs, mixture, wanted, speller)
        weight = float(mixture.weight)
        ticket.send(Neighbors(model=served.name, weight=weight, candidates=candidates, neighbors=found))

    # The query is the key that would be stored with one more token, whichever that is.
    span = Span.of(_lay_out(source, [*ids, 0], served))
    served.augmented.scorer.score(span.select(slice(-1, None)), describe)


def require_size(tokens: int, most: int) -> None:
    if tokens > most:
        raise Refusal(
            413, f"The request has {tokens:,} tokens, and this server takes {most:,}. Send it in parts."
        )


def require_known(ids: list[int], served: Served, field: str) -> list[int]:
    if (largest := max(ids, default=0)) >= (size := served.loaded.vocabulary_size):
        raise Refusal(400, f"{field} has the token id {largest}. Give ids below {size}.", param=field)
    return ids


def _source(request: ScoreRequest, served: Served) -> list[int]:
    if not served.settings.windowing.encoder_decoder:
        if request.source is not None:
            raise UserError(f"{served.name} has a causal model, which takes no source. Put it all in text.")
        return []
    if not (request.source and (ids := served.encode(request.source))):
        raise UserError(f"{served.name} has an encoder-decoder. Give a source, and its target as text.")
    return ids


def _ids(request: ScoreRequest, served: Served, closed: bool) -> list[int]:
    """A text's tokens: as a whole document's if `closed`, else without the tokens that would end it."""
    tokenizer = served.loaded.tokenizer
    if not isinstance(request.text, str):
        return require_known(request.text, served, "text")
    side = "text_target" if served.settings.windowing.encoder_decoder else "text"
    ids = served.loaded.readable(tokenizer(**{side: request.text}, verbose=False).input_ids)
    return ids if closed else ids[: len(ids) - len(specials(tokenizer, side).closing)]


def _lay_out(source: list[int], ids: list[int], served: Served) -> np.ndarray:
    """(n,) TOKEN."""
    windowing, both = served.settings.windowing, np.array(source + ids, np.int32)
    if not source:
        return text_tokens(both, windowing)
    if len(both) > windowing.context:
        raise UserError(
            f"The source and text have {len(both):,} tokens, and the store's context is "
            f"{windowing.context:,}. Shorten them."
        )
    return record_tokens(both, both, len(source))


def _neighbor(served: Served, row: int, value: int, distance: float, share: float) -> Neighbor:
    tokenizer = served.loaded.tokenizer
    found = Neighbor(row=row, distance=distance, share=share, token=tokenizer.decode([value]), token_id=value)
    if served.text.has_text(row):
        found.document, before, _, after = served.text.passage(row)
        speller = Speller(tokenizer, before, specials=True)
        found.before, found.token = tokenizer.decode(before), speller.add(value, last=not after)
        found.after = speller.peek(*after)
    return found


def _candidates(log_probs: Tensor, mixture: Mixture, wanted: list[int], speller: Speller) -> list[Candidate]:
    """The wanted tokens and each distribution's likeliest, best first. log_probs: (1, vocabulary)."""
    retrieved = torch.zeros_like(log_probs).scatter_add_(1, mixture.values, mixture.shares)
    chances = torch.cat([log_probs.exp(), retrieved, mixture.of_vocabulary(log_probs).exp()])
    best = chances.topk(CANDIDATES)
    tokens = list({*wanted, *best.indices[best.values > 0].tolist()})
    found = [
        Candidate(token=speller.peek(token), token_id=token, base=base, retrieved=share, knn=knn)
        for token, (base, share, knn) in zip(tokens, chances[:, tokens].T.tolist(), strict=True)
    ]
    return sorted(found, key=lambda candidate: -candidate.knn)


def _perplexity(log_probs: Sequence[float]) -> float | None:
    """None if there are no tokens, or one is impossible."""
    if not log_probs or min(log_probs) <= IMPOSSIBLE:
        return None
    return math.exp(min(-statistics.fmean(log_probs), 700))
