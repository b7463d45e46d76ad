"""Swap layers of our own copy of a model for quicker ones that compute the same function."""

from typing import Any

import torch
from torch import nn
from transformers.activations import FastGELUActivation, NewGELUActivation
from transformers.pytorch_utils import Conv1D

from datastore.hardware import has_onednn

# Packing keeps a second copy of the weights, which only a small model can afford.
PACKED_PARAMETERS = 1 << 30


class PackedLinear(nn.Module):
    """A linear layer on oneDNN, with its weights laid out once for the kernel instead of at every call."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        self.transposed = isinstance(layer, Conv1D)
        self.packed: torch.Tensor | None = None

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if self.packed is None:  # on first use, as a build never runs the head
            weight = self.weight.T if self.transposed else self.weight
            self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), None)
        outputs: torch.Tensor = torch.ops.mkldnn._linear_pointwise(
            inputs, self.packed, self.bias, "none", [], ""
        )
        return outputs


def use_fast_layers(model: nn.Module) -> None:
    weights = list(model.parameters())
    pack = sum(map(torch.numel, weights)) <= PACKED_PARAMETERS and all(map(has_onednn, weights))
    for parent in list(model.modules()):
        for name, layer in list(parent.named_children()):
            if type(layer) in (NewGELUActivation, FastGELUActivation):
                setattr(parent, name, nn.GELU(approximate="tanh"))
            elif pack and type(layer) in (nn.Linear, Conv1D):
                setattr(parent, name, PackedLinear(layer))
