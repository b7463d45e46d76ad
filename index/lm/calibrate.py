"""Search once for tokens whose answers are known, and keep what is needed to fit the mixing."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from datastore.progress import progress
from datastore.text import StoredText
from datastore.windows import Span, text_tokens
from index.lm.evidence import Evidence, Retriever
from index.lm.scoring import Predictions, Scorer
from index.search import Neighbours

OWN_TOKENS = 12288
CORPUS_TOKENS = 32768
EXCERPT_ROWS = 256
# Rows hidden on each side of a query, beyond its document: text that near is often on the same subject.
HIDDEN_ROWS = 16384
INVENTED_TEXTS, INVENTED_LENGTH = 32, 48


class Examples(NamedTuple):
    evidence: Evidence
    values: Tensor
    """(n,) the tokens that came next."""
    base: Tensor
    """(n,) the model's log-probability of each."""
    excerpts: Tensor
    """(n,) the number of the excerpt that each came from."""

    def select(self, rows: slice | Tensor) -> "Examples":
        return Examples(self.evidence.select(rows), self.values[rows], self.base[rows], self.excerpts[rows])


class Excerpt(NamedTuple):
    span: Span
    hidden: np.ndarray | None = None
    """(rows, 2): the range of stored rows that each must not find."""


def join(parts: list[Examples]) -> Examples:
    evidence, *rest = zip(*parts, strict=True)
    neighbours, *details = zip(*evidence, strict=True)
    found = Neighbours(*map(torch.cat, zip(*neighbours, strict=True)))
    return Examples(Evidence(found, *map(torch.cat, details)), *map(torch.cat, rest))


def collect(excerpts: list[Excerpt], scorer: Scorer, retriever: Retriever, label: str) -> Examples:
    parts: list[Examples] = []
    with progress(label, sum(len(excerpt.span.positions) for excerpt in excerpts), "tokens") as bar:
        span, hidden, numbers = _merged(excerpts)

        def keep(batch: Predictions) -> None:
            ranges = None if hidden is None else scorer.extractor.send(hidden[batch.rows])
            evidence = retriever.evidence(batch.keys, batch.log_probs, batch.history, hidden=ranges)
            parts.append(
                Examples(evidence, batch.values, batch.base, scorer.extractor.send(numbers[batch.rows]))
            )
            bar.update(len(batch.rows))

        scorer.score(span, keep)
    return join(parts)


def _merged(excerpts: list[Excerpt]) -> tuple[Span, np.ndarray | None, np.ndarray]:
    """One span of all the excerpts, so that short ones share batches, and each row's hidden range and number."""
    spans = [excerpt.span for excerpt in excerpts]
    offsets = np.cumsum([0, *(len(span.tokens) for span in spans)])
    positions = [span.positions + offset for span, offset in zip(spans, offsets, strict=False)]
    hidden = [np.zeros((len(span.positions), 2), int) if own is None else own for span, own in excerpts]
    return (
        Span(np.concatenate([span.tokens for span in spans]), np.concatenate(positions)),
        np.concatenate(hidden) if any(map(np.any, hidden)) else None,
        np.repeat(np.arange(len(spans)), list(map(len, positions))),
    )


def corpus_excerpts(span: Span) -> list[Excerpt]:
    """Pieces spread evenly over a corpus, up to CORPUS_TOKENS in all."""
    pieces = span.split(min(EXCERPT_ROWS, len(span.positions) // 8 + 1))
    count = max(1, len(pieces) * CORPUS_TOKENS // len(span.positions))
    return [Excerpt(pieces[number]) for number in _spread(len(pieces), count)]


def own_excerpts(text: StoredText) -> list[Excerpt]:
    """Pieces spread evenly over the store's text, each hiding the rows that would give its answers away."""
    excerpts, total = {}, sum(map(len, text.ranges.values()))
    for rows in text.ranges.values():
        for offset in _spread(len(rows), round(OWN_TOKENS / EXCERPT_ROWS * len(rows) / total)):
            first, span = text.span(rows[offset], EXCERPT_ROWS)
            excerpts[first] = Excerpt(span, _hidden_ranges(text, range(first, first + len(span.positions))))
    return list(excerpts.values())


def _hidden_ranges(text: StoredText, rows: range) -> np.ndarray:
    size = text.store.rows
    radius = min(HIDDEN_ROWS, size // 32)
    ranges = np.array(rows)[:, None] + [-radius, radius + 1]
    row = rows.start
    while row < rows.stop:
        document = text.document(row).rows
        own = ranges[row - rows.start : document.stop - rows.start]
        if len(document) <= size // 4:  # hiding a longer one would leave too little of the store
            own[:, 0], own[:, 1] = own[:, 0].clip(max=document.start), own[:, 1].clip(min=document.stop)
        row = document.stop
    return ranges


def _spread(size: int, count: int) -> Iterable[int]:
    return np.unique(((np.arange(count) + 0.5) * size / max(count, 1)).astype(int)).tolist()


@torch.inference_mode()
def invented_excerpts(scorer: Scorer) -> list[Excerpt]:
    """Text sampled from the model itself. No store can help with it, so it teaches the gate when to stay out."""
    model, windowing = scorer.model, scorer.settings.windowing
    start = windowing.bos if windowing.bos is not None else model.generation_config.bos_token_id
    if windowing.encoder_decoder or start is None:
        return []
    device = scorer.extractor.device
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(0)
        prompts = torch.full((INVENTED_TEXTS, 1), start, device=device)
        texts = model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            generation_config=type(model.generation_config)(do_sample=True, top_k=0, pad_token_id=start),
            max_new_tokens=min(INVENTED_LENGTH, windowing.context - 1),
        )
    return [Excerpt(Span.of(text_tokens(ids, windowing))) for ids in texts.cpu().numpy()]
