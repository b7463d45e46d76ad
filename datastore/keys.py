"""Run a model over spans of tokens, as far as its keys."""

import functools
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from datastore.batches import Batch, causal_batches, pair_batches
from datastore.errors import UserError
from datastore.hook import KeyHook, KeyReached, decoder_blocks
from datastore.progress import say
from datastore.shard import PendingRows
from datastore.windows import IGNORED, Span, Windowing

# Small batches stay in a CPU's cache; large ones keep a GPU busy.
BATCH_TOKENS = {"cpu": 1024, "cuda": 65536}


class KeyExtractor:
    def __init__(self, model: Any, layer: str, windowing: Windowing, batch_tokens: int | None = None) -> None:
        self.model, self.layer, self.windowing = model, layer, windowing
        self.device = next((p.device for p in model.parameters() if not p.is_meta), torch.device("cpu"))
        if self.device.type not in BATCH_TOKENS:
            raise UserError(
                f"The model is on {self.device}, which is not supported. Move it to the CPU or CUDA."
            )
        self.batch_tokens = batch_tokens or BATCH_TOKENS[self.device.type]

    @torch.inference_mode()
    def keys(self, span: Span, advance: Callable[[int], object] = lambda rows: None) -> torch.Tensor:
        """(rows, d) float16, on the model's device."""
        keys = torch.empty(len(span.positions), self.dimension, dtype=torch.float16, device=self.device)

        def fill(batch: Batch) -> None:
            found = self._all_keys(batch.inputs).flatten(0, 1).to(self.device)
            keys[self.send(batch.rows)] = found.index_select(0, self.send(batch.picks)).half()
            advance(len(batch.rows))

        self.for_each_batch(span, fill)
        return keys

    def for_each_batch(self, span: Span, step: Callable[[Batch], None]) -> None:
        """Call `step` on batches that cover the span, making them smaller whenever memory runs out."""
        left = np.ones(len(span.positions), bool)
        while left.any():
            rows = np.flatnonzero(left)
            try:
                for batch in self._batches(Span(span.tokens, span.positions[rows])):
                    step(batch._replace(rows=rows[batch.rows]))
                    left[rows[batch.rows]] = False
            except torch.OutOfMemoryError as error:
                if len(batch.inputs["input_ids"]) == 1:
                    raise UserError(
                        "One window does not fit in the GPU's memory. "
                        "Free the GPU, or pass --device-map auto or a smaller --context."
                    ) from error
                self.batch_tokens = min(self.batch_tokens, sum(map(np.size, _token_inputs(batch)))) // 2
                say(f"Out of GPU memory: going on with {self.batch_tokens} tokens per batch.")

    def forward(self, inputs: dict[str, np.ndarray]) -> Any:
        tensors = {name: self.send(array) for name, array in inputs.items()}
        if "labels" in tensors:
            tensors["decoder_input_ids"] = decoder_inputs(self.model, tensors.pop("labels"))
        return self.model(**tensors, use_cache=False)

    def send(self, array: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        return (
            tensor.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else tensor
        )

    @functools.cached_property
    @torch.inference_mode()
    def dimension(self) -> int:
        """The width of a key, from a trial that also refuses a model that looks ahead."""
        keys = self._trial([[3, 4, 5, 6], [3, 4, 8, 9]])
        if not _agree(keys[0, :2], keys[1, :2]):
            raise UserError(
                f"The input of {self.layer} depends on later tokens, so keys would see their values. "
                "Give a causal or encoder-decoder model, and a layer of its decoder."
            )
        return keys.shape[-1]

    @functools.cached_property
    @torch.inference_mode()
    def packs(self) -> bool:
        """Whether the model keeps documents apart when they share a line and position ids restart."""
        positions = np.array([[0, 1, 2, 0, 1]] * 2)
        try:
            packed = self._trial([[3, 4, 5, 6, 7], [9, 8, 3, 6, 7]], position_ids=positions)[:, 3:]
        except TypeError, ValueError:
            return False
        return torch.equal(packed[0], packed[1]) and _agree(packed[0], self._trial([[6, 7]])[0])

    @torch.inference_mode()
    def compile(self, span: Span) -> None:
        """Compile the blocks that hold no hook, and keep that only if it gives the same keys for a span."""
        expected = self.keys(span)
        hooked = dict(self.model.named_modules()).get(self.layer)
        blocks = [block for block in decoder_blocks(self.model) if hooked not in set(block.modules())]
        try:
            for block in blocks:
                block.compile(dynamic=True)
            problem = None if _agree(self.keys(span), expected) else "its keys differ"
        except Exception as error:  # no compiler, or a model that it cannot trace
            problem = str(error).strip().partition("\n")[0]
        if problem is not None:
            say(f"Going on without compiling the model: {problem}")
            for block in blocks:
                block._compiled_call_impl = None

    def _batches(self, span: Span) -> Iterator[Batch]:
        if self.windowing.encoder_decoder:
            return pair_batches(span, self.batch_tokens)
        return causal_batches(span, self.batch_tokens, self.windowing.bos, self.packs)

    def _all_keys(self, inputs: dict[str, np.ndarray]) -> torch.Tensor:
        with KeyHook(self.model, self.layer, stop=True) as hook:
            with suppress(KeyReached):
                self.forward(inputs)
            return hook.take(*inputs.get("labels", inputs["input_ids"]).shape)

    def _trial(self, lines: list[list[int]], **more: np.ndarray) -> torch.Tensor:
        ids = np.array(lines)
        if self.windowing.encoder_decoder:
            ids[:, -1] = ids[0, -1]  # mBART starts its decoder from the last label
            return self._all_keys({"input_ids": np.full((len(ids), 2), 3), "labels": ids})
        return self._all_keys({"input_ids": ids} | more)


def _token_inputs(batch: Batch) -> list[np.ndarray]:
    return [array for name, array in batch.inputs.items() if name in ("input_ids", "labels")]


def _agree(keys: torch.Tensor, expected: torch.Tensor) -> bool:
    """Equal but for rounding. Non-finite keys pass here, and are refused with their own message."""
    tolerance = 1e-4 if expected.dtype == torch.float32 else 3e-2
    return not (keys.float() - expected.float()).norm() > tolerance * expected.float().norm()


def decoder_inputs(model: Any, labels: torch.Tensor) -> torch.Tensor:
    """What an encoder-decoder's decoder reads in order to predict (batch, length) labels."""
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        shifted: torch.Tensor = model.prepare_decoder_input_ids_from_labels(labels=labels)
        return shifted
    shifted = labels.roll(1, dims=1)
    shifted[:, 0] = model.config.decoder_start_token_id
    return shifted.masked_fill(shifted == IGNORED, model.config.pad_token_id)


def to_host(keys: torch.Tensor, values: np.ndarray) -> PendingRows:
    """Start copying (rows, d) float16 keys off the device. The result waits for them, and checks them."""
    # One reduction finds any NaN or infinity, where isfinite would make a mask as large as the keys.
    finite = torch.stack(keys.aminmax()).isfinite().all()
    copied = None
    if keys.is_cuda:
        side = torch.cuda.Stream(keys.device)
        side.wait_stream(torch.cuda.current_stream(keys.device))
        with torch.cuda.stream(side):
            for tensor in (keys, finite):
                tensor.record_stream(side)
            keys, finite = keys.to("cpu", non_blocking=True), finite.to("cpu", non_blocking=True)
        copied = side.record_event()

    def finish() -> tuple[np.ndarray, np.ndarray]:
        if copied is not None:
            copied.synchronize()
        if not finite:
            raise UserError(
                "The model gave keys that are NaN, infinite or too large for float16; none was stored. "
                "Build a new store with --dtype float32, or with a normalised layer such as --layer final."
            )
        return keys.numpy(), np.ascontiguousarray(values, np.int32)

    return finish
