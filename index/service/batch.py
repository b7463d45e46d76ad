"""Generate for many choices at once. They join and leave between steps, over a left-padded cache."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from datastore.errors import UserError
from datastore.hook import KeyHook
from index.lm.evidence import HISTORY, NO_TOKEN
from index.lm.mix import Mixture, Plain
from index.service import metrics
from index.service.choice import Choice
from index.service.stores import Retrieval


def kind_of(choice: Choice) -> Hashable:
    """Choices of one kind can start in one batch."""
    served = choice.retrieval.served
    model = served.loaded.model
    any_length = _can_pad_left(model) or model.config.is_encoder_decoder
    return model, served.settings.layer, None if any_length else len(choice.prompt)


class Batch:
    def __init__(self, choices: list[Choice]) -> None:
        served = choices[0].retrieval.served
        self.choices, self.kind = choices, kind_of(choices[0])
        self._model, self._layer = served.loaded.model, served.settings.layer
        self._device = served.augmented.scorer.extractor.device
        self.can_join = _can_pad_left(self._model)
        # With no config, sliding-window layers keep all positions too, so that all have one length.
        self._cache = DynamicCache() if self.can_join else None
        self._encoded: tuple[Tensor, Tensor] | None = None
        self._fresh = True

    def step(self) -> None:
        """Give each choice one more token."""
        keys, logits = self._forward()
        # Counted first, so that the metrics hold every token that a client has.
        metrics.BATCH.observe(len(self.choices))
        metrics.GENERATED.inc(len(self.choices))
        log_probs = torch.log_softmax(logits.to(self._device), 1, dtype=torch.float32)
        groups: dict[Retrieval, list[int]] = defaultdict(list)
        for row, choice in enumerate(self.choices):
            groups[choice.retrieval].append(row)
        for retrieval, rows in groups.items():
            own = slice(None) if len(groups) == 1 else rows
            _advance([self.choices[row] for row in rows], retrieval, keys[own], log_probs[own])

    def drop_finished(self) -> None:
        rows = [row for row, choice in enumerate(self.choices) if not choice.finished]
        dropped = len(rows) < len(self.choices)
        self.choices = [self.choices[row] for row in rows]
        if rows and dropped and self._cache is not None:
            self._cache.reorder_cache(torch.tensor(rows))
            self._encoded = self._encoded and (self._encoded[0][rows], self._encoded[1][rows])
            if self.can_join:
                self._fit_cache([self])

    def join(self, other: Batch) -> None:
        """Take over the choices of a batch of the same kind. Both have made a step."""
        self.choices = self.choices + other.choices
        self._fit_cache([self, other])

    def _fit_cache(self, batches: list[Batch]) -> None:
        """Stack the batches' caches, padded or cut on the left to the longest choice."""
        length = max(len(choice.read) for choice in self.choices) - 1
        caches: list[Any] = [batch._cache for batch in batches]
        for layers in zip(*(cache.layers for cache in caches), strict=True):
            for name in ("keys", "values"):
                parts = [getattr(layer, name) for layer in layers]
                fitted = [pad(part, (0, 0, length - part.shape[2], 0)) for part in parts]
                setattr(layers[0], name, torch.cat(fitted))

    def _forward(self) -> tuple[Tensor, Tensor]:
        """(batch, d) keys and (batch, vocabulary) logits, after the tokens that the cache lacks."""
        ids, mask = self._padded(
            [choice.read if self._fresh else choice.read[-1:] for choice in self.choices]
        )
        if self._model.config.is_encoder_decoder:
            hidden, mask = self._encoded = self._encoded or self._encode()
            inputs = {"decoder_input_ids": ids, "encoder_outputs": (hidden,), "attention_mask": mask}
        elif self.can_join:
            lengths = torch.tensor([len(choice.read) for choice in self.choices], device=self._device)
            positions = torch.arange(-int(lengths.max()), 0, device=self._device) + lengths[:, None]
            inputs = {"input_ids": ids, "attention_mask": (positions >= 0).long()}
            inputs["position_ids"] = positions[:, -ids.shape[1] :].clamp(min=0)
        else:  # all have one length
            inputs = {"input_ids": ids}
        wanted = {"logits_to_keep": 1} if "logits_to_keep" in _parameters(self._model) else {}
        with KeyHook(self._model, self._layer) as hook:
            outputs = self._model(**inputs, **wanted, cache=self._cache, use_cache=True)
            keys = hook.take(len(ids))[:, -1]
        self._cache, self._fresh = outputs.cache, False
        return keys, outputs.logits[:, -1]

    def _encode(self) -> tuple[Tensor, Tensor]:
        ids, mask = self._padded([choice.prompt for choice in self.choices], "right")
        return self._model.get_encoder()(input_ids=ids, attention_mask=mask)[0], mask

    def _padded(self, lines: list[list[int]], side: str = "left") -> tuple[Tensor, Tensor]:
        ids = _stack(lines, max(map(len, lines)), side).to(self._device)
        return ids.clamp(min=0), (ids != NO_TOKEN).long()


def _advance(choices: list[Choice], retrieval: Retrieval, keys: Tensor, base: Tensor) -> None:
    """Mix, and let each choice take a token. keys: (n, d). base: (n, vocabulary) log-probabilities."""
    if isinstance(retrieval.mixer, Plain) and retrieval.mixer.weight == 0:
        for choice, log_probs in zip(choices, base, strict=True):
            choice.accept(choice.pick(log_probs), log_probs, None)
        return
    history = _stack([choice.read[: -HISTORY - 1 : -1] for choice in choices], HISTORY, "right")
    evidence, mixture = retrieval.mix(keys, base, history)
    mixed = mixture.of_vocabulary(base)
    tokens = [choice.pick(log_probs) for choice, log_probs in zip(choices, mixed, strict=True)]
    rows = _rows_behind(torch.tensor(tokens, device=base.device), mixed, mixture, evidence.neighbours.ids)
    for choice, token, log_probs, row in zip(choices, tokens, mixed, rows, strict=True):
        document = retrieval.served.document(row)
        choice.accept(token, log_probs, None if document is None else (row, document))


def _rows_behind(tokens: Tensor, mixed: Tensor, mixture: Mixture, ids: Tensor) -> list[int]:
    """For each of (n,) tokens, the row that spoke most for it, or -1 if the model gave most of its chance."""
    votes = mixture.shares * (mixture.values == tokens[:, None])
    retrieved = 2 * mixture.weight * votes.sum(1) > mixed.gather(1, tokens[:, None])[:, 0].exp()
    return ids.gather(1, votes.argmax(1, keepdim=True))[:, 0].where(retrieved, -1).tolist()


def _stack(lines: list[list[int]], width: int, side: str) -> Tensor:
    gaps = ([NO_TOKEN] * (width - len(line)) for line in lines)
    pairs = zip(gaps, lines, strict=True)
    return torch.tensor([gap + line if side == "left" else line + gap for gap, line in pairs])


def require_cache(model: Any) -> None:
    if "cache" not in _parameters(model):
        raise UserError(
            "This model takes no cache, so the service cannot generate with it. Use `knn-lm generate`."
        )


@functools.cache
def _parameters(model: Any) -> set[str]:
    return set(inspect.signature(model.forward).parameters)


@functools.cache
def _can_pad_left(model: Any) -> bool:
    """Whether it is told its positions, and its cache is nothing but keys and values."""
    if model.config.is_encoder_decoder or "position_ids" not in _parameters(model):
        return False
    layers = DynamicCache(config=model.config).layers
    return all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)
