"""Swap layers of our own copy of a model for quicker or more precise ones that compute the same function."""

from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.activations import FastGELUActivation, NewGELUActivation
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask
from transformers.pytorch_utils import Conv1D

from datastore.hardware import AVX512, has_onednn, onednn_is_quicker

# Packing keeps a second copy of the weights, which only a small model can afford.
PACKED_PARAMETERS = 1 << 30
QUERY_BLOCK = 128
_UNFUSED_GELUS = (NewGELUActivation, FastGELUActivation)


class PackedLinear(nn.Module):
    """A linear layer on oneDNN, with its weights laid out once for the kernel instead of at every call."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        self.transposed = isinstance(layer, Conv1D)
        self.out_features, self.in_features = self.weight.shape[:: -1 if self.transposed else 1]
        self.activation: tuple[str, list[float], str] = ("none", [], "")
        self.packed: Tensor | None = None

    def forward(self, inputs: Tensor) -> Tensor:
        weight = self.weight.T if self.transposed else self.weight
        if not onednn_is_quicker(inputs):
            return nn.functional.linear(inputs, weight, self.bias)
        if self.packed is None:  # on first use, as a build never runs the head
            self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), None)
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, self.packed, self.bias, *self.activation)
        return outputs


class SigmoidGelu(nn.Module):
    """GELU's tanh form, written with a sigmoid, which a CPU computes in under half the time."""

    def forward(self, inputs: Tensor) -> Tensor:
        scale = 2 * (2 / torch.pi) ** 0.5
        gate = torch.addcmul(inputs.new_tensor(scale), inputs, inputs, value=0.044715 * scale)
        return gate.mul_(inputs).sigmoid_().mul_(inputs)


class CentredHead(nn.Module):
    """A half-precision head with float32 logits.

    GPT-2's logits lie near -100, where bfloat16 steps by 0.5, which costs up to 1% of perplexity. So what
    all logits share is multiplied apart, in float32.
    """

    def __init__(self, head: nn.Linear, pack: bool) -> None:
        super().__init__()
        self.weight, self.bias, self.pack = head.weight, head.bias, pack
        self.centred: nn.Module | None = None

    def forward(self, hidden: Tensor) -> Tensor:
        if self.centred is None:
            self.mean = self.weight.mean(0, keepdim=True)
            layer = nn.Linear(self.weight.shape[1], self.weight.shape[0], device="meta")
            layer.weight, layer.bias = nn.Parameter(self.weight - self.mean, requires_grad=False), self.bias
            self.centred = PackedLinear(layer) if self.pack else layer
        logits: Tensor = self.centred(hidden).float()
        return logits.add_(hidden.float() @ self.mean.float().T)


def blocked_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Long causal attention as plain bfloat16 products, a block of queries at a time.

    Without AMX, torch's fused CPU kernel leaves the bfloat16 instructions unused, and takes twice as long.
    query: (batch, heads, length, width). Returns (batch, length, heads, width).
    """
    length = query.shape[2]
    causal = options.get("is_causal") is not False and getattr(module, "is_causal", True)
    plain = mask is None and options.get("position_bias") is None and options.get("softcap") is None
    if not (causal and plain and key.shape[2] == length > 2 * QUERY_BLOCK):
        return sdpa_attention_forward(module, query, key, value, mask, **options)  # type: ignore[no-any-return]
    query = query * (options.get("scaling") or query.shape[-1] ** -0.5)
    # What all keys share adds one number to a query's scores, which softmax ignores but rounding does not.
    key = key - key[:, :, :1]
    key, value = (repeat_kv(side, query.shape[1] // side.shape[1]).contiguous() for side in (key, value))
    future = query.new_full((QUERY_BLOCK, QUERY_BLOCK), -torch.inf).triu(1)
    outputs = query.new_empty(len(query), length, query.shape[1], value.shape[-1])
    for start in range(0, length, QUERY_BLOCK):
        stop = min(start + QUERY_BLOCK, length)
        scores = query[:, :, start:stop] @ key[:, :, :stop].mT
        scores[..., start:] += future[: stop - start, : stop - start]
        outputs[:, start:stop] = (scores.softmax(-1) @ value[:, :, :stop]).transpose(1, 2)
    return outputs, None


transformers.AttentionInterface.register("blocked_sdpa", blocked_attention)
AttentionMaskInterface.register("blocked_sdpa", sdpa_mask)


def use_fast_layers(model: Any) -> None:
    weights = list(model.parameters())
    on_onednn = all(map(has_onednn, weights))
    pack = on_onednn and sum(map(torch.numel, weights)) <= PACKED_PARAMETERS
    head = model.get_output_embeddings()
    if type(head) is nn.Linear and head.weight.itemsize == 2 and not hasattr(head, "_hf_hook"):
        model.set_output_embeddings(CentredHead(head, pack))
    for parent in list(model.modules()):
        for name, layer in list(parent.named_children()):
            if pack and type(layer) in (nn.Linear, Conv1D):
                setattr(parent, name, PackedLinear(layer))
        for name, layer in list(parent.named_children()):
            if type(layer) in _UNFUSED_GELUS:
                setattr(parent, name, _fused_gelu(parent))
    without_amx = on_onednn and not torch.cpu.get_capabilities().get("amx_bf16")
    if without_amx and model.dtype == torch.bfloat16 and model.config._attn_implementation == "sdpa":
        model.set_attn_implementation("blocked_sdpa")


def _fused_gelu(parent: nn.Module) -> nn.Module:
    """What replaces a module's GELU: nothing, in a plain two-layer MLP whose first product can do it.

    Without AVX-512, that would slow the product by more than a separate GELU takes.
    """
    others = [layer for layer in parent.children() if not isinstance(layer, (nn.Dropout, *_UNFUSED_GELUS))]
    match others:
        case [PackedLinear(), *_] if not AVX512:
            return SigmoidGelu()
        case [PackedLinear() as up, PackedLinear() as down] if (
            up.in_features < up.out_features == down.in_features
        ):
            up.activation = ("gelu", [], "tanh")
            return nn.Identity()
    return nn.GELU(approximate="tanh")
