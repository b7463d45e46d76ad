"""Find where a model's keys are, and catch them there. Building, evaluating and generating all use this."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from datastore.errors import UserError

FINAL = "final"
_FEED_FORWARD = ("mlp", "ffn", "feed_forward", "DenseReluDense", "fc1")


class KeyReached(Exception):
    """Ends a forward pass whose keys have been caught."""


def decoder_blocks(model: Any) -> nn.ModuleList:
    """The decoder's longest list of modules that is inside no other list."""

    def outermost_lists(module: nn.Module) -> Iterator[nn.ModuleList]:
        for child in module.children():
            yield from [child] if isinstance(child, nn.ModuleList) else outermost_lists(child)

    return max(outermost_lists(model.get_decoder()), key=len, default=nn.ModuleList())


def find_layer(model: Any, layer: str | None) -> str:
    """Check a requested layer. With none, give the path of the last block's feed-forward module."""
    # Modules without weights are left out: activations may be fused into the layer before them.
    paths = {
        module: path for path, module in model.named_modules() if next(module.parameters(), None) is not None
    }
    if layer == FINAL or (layer and layer in paths.values()):
        return layer
    candidates = [
        paths[module] for block in decoder_blocks(model)[-1:] for module in block.modules() if module in paths
    ]
    if layer is None:
        for path in candidates:
            if path.rpartition(".")[2] in _FEED_FORWARD:
                return path
    cause = (
        f"The model has no module {layer} with weights."
        if layer
        else "The model's last block has no known MLP."
    )
    raise UserError(f"{cause} Pass --layer with one of: {', '.join([FINAL, *candidates])}.")


class KeyHook:
    """While entered, keeps the keys of the latest forward pass. With `stop`, it ends the pass there."""

    def __init__(self, model: Any, layer: str, stop: bool = False) -> None:
        self.model, self.layer, self.stop = model, layer, stop
        self._keys: torch.Tensor | None = None

    def __enter__(self) -> KeyHook:
        if self.layer == FINAL:
            decoder = self.model.get_decoder()
            self._handle = decoder.register_forward_hook(lambda _, __, outputs: self._catch(outputs[0]))
        else:
            self._handle = self.model.get_submodule(self.layer).register_forward_pre_hook(
                lambda _, args, kwargs: self._catch([*args, *kwargs.values()][0]), with_kwargs=True
            )
        return self

    def __exit__(self, *_: object) -> None:
        self._handle.remove()
        self._keys = None

    def take(self, batch: int, length: int | None = None) -> torch.Tensor:
        """(batch, length, d): the keys caught since the last call."""
        keys, self._keys = self._keys, None
        remedy = "Pass --layer with a decoder module that takes the hidden states, or 'final'."
        if keys is None:
            raise UserError(f"The layer {self.layer} never ran, so there are no keys. {remedy}")
        per_token = isinstance(keys, torch.Tensor) and keys.is_floating_point() and keys.ndim in (2, 3)
        if not per_token or (length and keys.shape[:-1].numel() != batch * length):
            raise UserError(f"The input of {self.layer} is not one vector per token. {remedy}")
        return keys.reshape(batch, -1, keys.shape[-1])

    def _catch(self, keys: torch.Tensor) -> None:
        self._keys = keys
        if self.stop:
            raise KeyReached
