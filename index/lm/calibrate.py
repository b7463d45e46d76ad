"""Search once for tokens whose answers are known, and keep what is needed to fit the mixing."""

import itertools
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from datastore.progress import progress
from datastore.text import StoredText
from datastore.windows import Span, text_tokens
from index.lm.evidence import Evidence, Retriever
from index.search import Neighbours

if TYPE_CHECKING:  # it brings in transformers, which reading a tuning does not need
    from index.lm.scoring import Predictions, Scorer

# Tuning reads an eighth of the store's own text, within these bounds.
FEWEST_OWN_TOKENS, MOST_OWN_TOKENS = 6144, 24576
CORPUS_TOKENS = 49152
EXCERPT_ROWS, OWN_EXCERPTS = 512, 48
# Rows hidden on each side of a query, beyond its document: text that near is often on the same subject.
HIDDEN_ROWS = 16384
INVENTED_TEXTS, INVENTED_LENGTH = 32, 64


class Examples(NamedTuple):
    evidence: Evidence
    values: Tensor
    """(n,) the tokens that came next."""
    base: Tensor
    """(n,) the model's log-probability of each."""
    bands: Tensor
    """(n,) the band of rarity of each. That depends on the excerpt, so `evidence.bands` is not for these."""
    excerpts: Tensor
    """(n,) the number of the excerpt that each came from."""

    def select(self, rows: slice | Tensor) -> Examples:
        return Examples(self.evidence.select(rows), *(column[rows] for column in self[1:]))  # type: ignore[call-overload]


class Excerpt(NamedTuple):
    span: Span
    hidden: np.ndarray | None = None
    """(rows, 2): the range of stored rows that each must not find."""


def join(parts: list[Examples]) -> Examples:
    evidence, *rest = zip(*parts, strict=True)
    neighbours, *details, bands = zip(*evidence, strict=True)
    found = Neighbours(*map(torch.cat, zip(*neighbours, strict=True)))
    return Examples(Evidence._make([found, *map(torch.cat, details), bands[0]]), *map(torch.cat, rest))


def collect(excerpts: list[Excerpt], scorer: Scorer, retriever: Retriever) -> Examples:
    parts: list[Examples] = []
    edges = np.cumsum([0, *(len(excerpt.span.positions) for excerpt in excerpts)])

    def keep(batch: Predictions) -> None:
        numbers = np.searchsorted(edges, batch.rows, side="right") - 1
        runs = np.flatnonzero(np.diff(numbers, prepend=-1, append=-1))
        made = []  # kept only at the end, since a batch that runs out of memory is done again
        for rows in itertools.starmap(slice, itertools.pairwise(runs)):
            number, hidden = numbers[rows.start], excerpts[numbers[rows.start]].hidden
            ranges = (
                None if hidden is None else scorer.extractor.send(hidden[batch.rows[rows] - edges[number]])
            )
            evidence = retriever.evidence(
                batch.keys[rows], batch.log_probs[rows], batch.history[rows], hidden=ranges
            )
            values = batch.values[rows]
            places = torch.full_like(values, number)
            made.append(Examples(evidence, values, batch.base[rows], evidence.bands[values], places))
        parts.extend(made)
        bar.update(len(batch.rows))

    with progress("Tuning", int(edges[-1]), "tokens") as bar:
        scorer.score(_merged([excerpt.span for excerpt in excerpts]), keep)
    return join(parts)


def _merged(spans: list[Span]) -> Span:
    """One span of all, so that short ones share batches."""
    offsets = np.cumsum([0, *(len(span.tokens) for span in spans)])
    positions = [span.positions + offset for span, offset in zip(spans, offsets, strict=False)]
    return Span(np.concatenate([span.tokens for span in spans]), np.concatenate(positions))


def corpus_excerpts(span: Span) -> list[Excerpt]:
    """Pieces spread evenly over a corpus, up to CORPUS_TOKENS in all."""
    pieces = span.split(min(EXCERPT_ROWS, len(span.positions) // 8 + 1))
    count = max(1, len(pieces) * CORPUS_TOKENS // len(span.positions))
    return [Excerpt(pieces[number]) for number in _spread(len(pieces), count)]


def own_excerpts(text: StoredText) -> list[Excerpt]:
    """Pieces spread evenly over the store's text, each hiding the rows that would give its answers away."""
    corpora = list(text.ranges.values())
    edges = np.cumsum([0, *map(len, corpora)])
    tokens = min(max(edges[-1] // 8, FEWEST_OWN_TOKENS), MOST_OWN_TOKENS)
    # A window's context costs the same for few rows as for many, so an excerpt is no shorter than the stride.
    length = min(max(tokens // OWN_EXCERPTS, text.store.settings.windowing.stride), EXCERPT_ROWS)
    excerpts, rows = [], range(0)
    for offset in _spread(edges[-1], tokens // length):
        corpus = np.searchsorted(edges, offset, side="right") - 1
        first, span = text.span(corpora[corpus][offset - edges[corpus]], length)
        if first >= rows.stop:  # no row twice, or held-out text would be fitted on
            rows = range(first, first + len(span.positions))
            excerpts.append(Excerpt(span, _hidden_ranges(text, rows)))
    return excerpts


def copied(examples: Examples) -> Tensor:
    """(n,) bool: the excerpts that stand in the store a second time, where hiding their own rows is no use.

    Their nearest neighbour is nearly always right, even where the model is not sure.
    """
    unsure = examples.base < math.log(0.5)
    right = unsure & (examples.evidence.neighbours.values[:, 0] == examples.values)
    hits, chances = (examples.excerpts.bincount(part.float()) for part in (right, unsure))
    return (hits > 0.85 * chances)[examples.excerpts]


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
    """Text sampled from the model. No store can help with it, so it teaches the gate when to stay out."""
    model, windowing = scorer.model, scorer.settings.windowing
    start = windowing.bos if windowing.bos is not None else model.generation_config.bos_token_id
    if windowing.encoder_decoder or start not in range(len(model.get_input_embeddings().weight)):
        return []
    device = scorer.extractor.device
    random = torch.Generator(device).manual_seed(0)
    texts, cache = torch.full((INVENTED_TEXTS, 1), start, device=device), None
    for _ in range(min(INVENTED_LENGTH, windowing.context - 1)):
        outputs = model(texts[:, -1:] if cache else texts, cache=cache, use_cache=True)
        totals, cache = outputs.logits[:, -1].to(device).float().softmax(1).cumsum(1), outputs.get("cache")
        # Quicker than multinomial, which draws a number for every token of the vocabulary.
        drawn = torch.rand(len(texts), 1, generator=random, device=device) * totals[:, -1:]
        texts = torch.cat([texts, torch.searchsorted(totals, drawn)], 1)
    return [Excerpt(Span.of(text_tokens(ids, windowing))) for ids in texts.cpu().numpy()]
