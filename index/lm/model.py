"""Make a transformers model a kNN-LM, for its own forward and generate."""

import functools
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from datastore.config import Location
from datastore.errors import UserError
from datastore.hook import KeyHook
from datastore.keys import decoder_inputs
from datastore.model import call_arguments, fingerprint, require_eval_mode, unwrap
from datastore.reader import Store
from index.lm.augmented import Augmented
from index.lm.config import MixOptions
from index.lm.evidence import HISTORY, NO_TOKEN, histories
from index.search import Searcher

# Positions mixed at a time, which bounds the memory of a long input.
CHUNK = 1024


class KnnLM:
    """Inside `with KnnLM(model, store):`, the model's logits are the kNN-LM's log-probabilities.

    Leaving restores the model. It can be entered again, and is for inference, from one thread at a time.
    """

    def __init__(self, model: Any, store: Location | Augmented, options: MixOptions | None = None) -> None:
        self.model = model
        if isinstance(store, Augmented):
            self.augmented = store
            return
        opened, inner, options = Store(store), unwrap(model), options or MixOptions()
        opened.settings.check_model(inner.name_or_path or type(inner).__name__, fingerprint(inner))
        require_eval_mode(inner)
        self.augmented = Augmented(inner, Searcher(opened, options, inner.device), options)

    def __enter__(self) -> Any:
        model = self.augmented.model
        if hasattr(model, "_knn_lm"):
            raise UserError("This model is already inside a KnnLM block. Leave that one first.")
        self._read: Tensor | None = None
        self._whole: Tensor | None = None
        self._cleanup = cleanup = ExitStack()
        self._hook = cleanup.enter_context(KeyHook(model, self.augmented.store.settings.layer))
        cleanup.enter_context(model.register_forward_hook(self._replace_logits, with_kwargs=True))
        _set_until(cleanup, model, "_knn_lm", True)
        prepare = model.prepare_inputs_for_generation

        # With a cache, forward sees one token, and beams change places. Only this step sees whole sequences.
        @functools.wraps(prepare)
        def prepare_and_note(input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
            self._whole = _without_padding(input_ids, kwargs.get(f"{self._side}attention_mask"))
            return prepare(input_ids, *args, **kwargs)

        _set_until(cleanup, model, "prepare_inputs_for_generation", prepare_and_note)
        return self.model

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def _side(self) -> str:
        return "decoder_" if self.augmented.store.settings.windowing.encoder_decoder else ""

    @torch.no_grad()
    def _replace_logits(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], outputs: Any) -> Any:
        if isinstance(outputs, tuple):
            raise UserError("KnnLM needs the model's named outputs. Leave out return_dict=False.")
        given = call_arguments(model, args, kwargs)
        batch, length, _ = outputs.logits.shape
        keys = self._hook.take(batch)
        kept = given.get("logits_to_keep")
        kept = kept if isinstance(kept, Tensor) else slice(-length, None)
        history = histories(self._tokens_read(given, keys))[:, -keys.shape[1] :]
        flat = (part.flatten(0, 1).split(CHUNK) for part in (keys[:, kept], outputs.logits, history[:, kept]))
        mixed = [self.augmented.mix(*parts) for parts in zip(*flat, strict=True)]
        outputs.logits = (torch.cat(mixed) if len(mixed) > 1 else mixed[0]).view(batch, length, -1)
        if (labels := given.get("labels")) is not None:
            shift = 0 if self._side else 1
            predicted = outputs.logits[:, : length - shift].flatten(0, 1)
            outputs.loss = torch.nn.functional.nll_loss(
                predicted, labels[:, shift:].flatten().to(predicted.device)
            )
        return outputs

    def _tokens_read(self, given: dict[str, Any], keys: Tensor) -> Tensor:
        """(batch, length or more): the tokens of this pass, after the last few that its cache holds."""
        batch, length, _ = keys.shape
        ids, mask = given.get(f"{self._side}input_ids"), given.get(f"{self._side}attention_mask")
        if ids is None and self._side and given.get("labels") is not None:
            ids = decoder_inputs(self.augmented.model, given["labels"])
        cache = given.get("cache") or given.get("past_key_values")
        if ids is None:  # embeddings were given
            read = torch.full((batch, length), NO_TOKEN, device=keys.device)
        elif self._whole is not None:
            read = self._whole
        else:
            read = _without_padding(ids, mask)
            if (
                cache
                and cache.get_seq_length() > length
                and self._read is not None
                and len(self._read) == batch
            ):
                read = torch.cat([self._read, read], 1)
        self._read, self._whole = read[:, -HISTORY:], None
        return read[:, -length - HISTORY :]


def _without_padding(ids: Tensor, mask: Any) -> Tensor:
    if not (isinstance(mask, Tensor) and mask.ndim == 2 and ids.numel()):
        return ids
    return ids.masked_fill(mask[:, -ids.shape[1] :] == 0, NO_TOKEN)


def _set_until(cleanup: ExitStack, model: Any, name: str, value: object) -> None:
    if name in vars(model):
        cleanup.callback(setattr, model, name, getattr(model, name))
    else:
        cleanup.callback(delattr, model, name)
    setattr(model, name, value)
