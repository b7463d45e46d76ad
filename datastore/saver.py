"""Make a store from the forward passes of your own loop."""

import inspect
from contextlib import ExitStack, suppress
from types import TracebackType
from typing import Any

import numpy as np
import torch
import transformers
from accelerate.data_loader import IterableDatasetShard
from accelerate.utils import gather_object
from torch import Tensor

from datastore import records
from datastore.config import KeyOptions, Location
from datastore.errors import UserError
from datastore.hook import KeyHook
from datastore.keys import to_host
from datastore.manifest import MANIFEST, SETTINGS, Manifest, require_empty, shard_name
from datastore.model import LoadedModel, call_arguments, require_eval_mode, save_model_files, unwrap
from datastore.ranks import Ranks
from datastore.settings import resolve_settings
from datastore.shard import BATCH_BYTES, SHARD_BYTES, ShardWriter, row_bytes
from datastore.storage import Folder
from datastore.windows import IGNORED

# One sample's (rows, d) float16 keys and (rows,) int32 values.
Sample = tuple[np.ndarray, np.ndarray]


class Saver:
    """Inside `with Saver(model, out, accelerator):`, each `model(**batch)` with labels adds its rows.

    Every rank runs the block, and only the main one touches the store. Rows are in the dataset's order.
    Calls without labels, such as those of `generate`, add nothing. `options` names the layer, and the
    windows that evaluation will use.
    """

    def __init__(
        self,
        model: Any,
        out: Location,
        accelerator: Any = None,
        tokenizer: Any = None,
        options: KeyOptions | None = None,
    ) -> None:
        self._model, self._folder, self._accelerator = unwrap(model), Folder(out), accelerator
        self._ranks = Ranks(alone=accelerator is None or accelerator.num_processes == 1)
        require_eval_mode(self._model)
        name = self._model.name_or_path
        if tokenizer is None and name:
            with suppress(OSError, ValueError):  # a store works without one
                tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        self._loaded = LoadedModel.named(name or type(self._model).__name__, self._model, tokenizer)
        self._settings = resolve_settings(self._loaded, options or KeyOptions())
        self._takes_positions = "position_ids" in inspect.signature(self._model.forward).parameters

    def __enter__(self) -> Saver:
        self._waiting: list[Sample] = []
        self._waiting_rows = self._shard_rows = self._shards = 0
        with ExitStack() as cleanup:
            self._ranks.from_main(lambda: self._claim(cleanup))
            self._writer = cleanup.enter_context(ShardWriter(self._folder, self._settings.dimension))
            self._hook = cleanup.enter_context(KeyHook(self._model, self._settings.layer))
            cleanup.enter_context(
                self._model.register_forward_pre_hook(self._number_tokens, with_kwargs=True)
            )
            cleanup.enter_context(self._model.register_forward_hook(self._save, with_kwargs=True))
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is not None:
            self._cleanup.__exit__(type(error), error, trace)
            return
        with self._cleanup:
            while self._exchange(None):  # other ranks may have more batches than this one
                pass
            self._flush(last=True)
        self._ranks.from_main(self._finish)

    def _claim(self, cleanup: ExitStack) -> None:
        require_empty(self._folder)
        cleanup.enter_context(self._folder.locked())
        records.save(self._folder, SETTINGS, self._settings)

    def _number_tokens(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Models such as GPT-2 count left padding as positions, which would change every key."""
        given = call_arguments(model, args, kwargs)
        mask = given.get("attention_mask")
        if given.get("labels") is None or given.get("position_ids") is not None or not self._takes_positions:
            return None
        if mask is None or mask.ndim != 2 or mask[:, 0].all():
            return None
        return args, kwargs | {"position_ids": (mask.long().cumsum(1) - 1).clamp(min=0)}

    def _save(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], outputs: Any) -> None:
        given = call_arguments(model, args, kwargs)
        if given.get("labels") is None:
            return
        require_eval_mode(model)
        keys = self._hook.take(*given["labels"].shape).detach()
        labels, kept = given["labels"].to(keys.device), self._scored(given).to(keys.device)
        if not self._settings.windowing.encoder_decoder:
            keys, labels = keys[:, :-1], labels[:, 1:]
        values = labels[kept].cpu().numpy()
        columns = to_host(keys[kept].half(), values)() if len(values) else (values, values)
        edges = kept.sum(1).cumsum(0)[:-1].tolist()
        self._exchange(list(zip(*(np.split(column, edges) for column in columns), strict=True)))

    def _scored(self, given: dict[str, Any]) -> Tensor:
        """Which keys become rows: (batch, length) for an encoder-decoder, else (batch, length - 1)."""
        pairs, config = self._settings.windowing.encoder_decoder, self._model.config
        scored: Tensor = given["labels"] != IGNORED
        mask = given.get("decoder_attention_mask" if pairs else "attention_mask")
        real: Tensor = mask.bool() if mask is not None and mask.ndim == 2 else torch.ones_like(scored)
        if pairs:
            # A tokenizer pads targets with its pad token, and gives no mask for them.
            padding = IGNORED if config.pad_token_id in (None, config.eos_token_id) else config.pad_token_id
            return scored & real & given["labels"].ne(padding)  # type: ignore[no-any-return]
        if given.get("position_ids") is not None:
            scored &= given["position_ids"] != 0  # where documents are packed, one starts here
        return (scored & real)[:, 1:] & real[:, :-1]

    def _exchange(self, samples: list[Sample] | None) -> bool:
        """Pass this rank's samples to the main one. Returns whether any rank had a batch."""
        busy = [samples is not None]
        if not any(gather_object(busy) if self._ranks.count > 1 else busy):
            return False
        gathered = [sample for batch in self._ranks.gather(samples) for sample in batch or []]
        for sample in gathered[: self._real_samples()]:
            if len(sample[1]):
                self._waiting.append(sample)
                self._waiting_rows += len(sample[1])
        if self._waiting_rows * row_bytes(self._settings.dimension) >= BATCH_BYTES:
            self._flush()
        return True

    def _real_samples(self) -> int | None:
        """accelerate fills the last batch with repeated samples. This is how many come before those."""
        if self._ranks.count == 1:
            return None
        state = self._accelerator.gradient_state
        dataset = getattr(state.active_dataloader, "dataset", None)
        if isinstance(dataset, IterableDatasetShard) and not dataset.drop_last and state.remainder < 0:
            raise UserError(
                "accelerate repeats unknown samples of an iterable dataset, so rows would repeat. "
                "Use DataLoaderConfiguration(dispatch_batches=True), or a dataset with a length."
            )
        return state.remainder if state.end_of_dataloader and state.remainder > 0 else None

    def _flush(self, last: bool = False) -> None:
        if self._waiting:
            if not self._shard_rows:
                self._writer.begin(shard_name(0, self._shards))
                self._shards += 1
            keys, values = map(np.concatenate, zip(*self._waiting, strict=True))
            self._writer.write(lambda: (keys, values))
            self._waiting, self._waiting_rows, self._shard_rows = [], 0, self._shard_rows + len(values)
        full = self._shard_rows * row_bytes(self._settings.dimension) > SHARD_BYTES - BATCH_BYTES
        if self._shard_rows and (full or last):
            self._writer.end()
            self._shard_rows = 0

    def _finish(self) -> None:
        shards = self._writer.shards
        if not shards:
            self._folder.remove(SETTINGS)
            raise UserError("No row was saved. Call the model with `labels` inside the Saver block.")
        save_model_files(self._folder, self._model, self._loaded.tokenizer)
        records.save(self._folder, MANIFEST, Manifest(sum(shard.rows for shard in shards), shards))
