"""What the device at hand is good at."""

import ctypes
import platform

import torch

from datastore.config import Precision

AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
FEW_ROWS = 256


def resolve_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """`auto` is a fixed rule: half precision where the hardware multiplies in it, else float32."""
    if precision != "auto":
        dtype: torch.dtype = getattr(torch, precision)
        return dtype
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    features = torch.cpu.get_capabilities()
    return torch.bfloat16 if features.get("avx512_bf16") or features.get("amx_bf16") else torch.float32


def has_onednn(tensor: torch.Tensor) -> bool:
    """Whether oneDNN can multiply this tensor."""
    if not (tensor.is_cpu and torch.backends.mkldnn.is_available()):
        return False
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return False
    return tensor.dtype in (torch.float32, resolve_dtype("auto", tensor.device))


def onednn_is_quicker(inputs: torch.Tensor) -> bool:
    """With AVX-512, on AMD, it is three times as fast as torch's default. With AVX2 it wins on few rows."""
    return AVX512 or inputs.numel() <= FEW_ROWS * inputs.shape[-1]


def linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """(n, d) inputs times (m, d) weight, plus (m,) bias, by the quickest kernel. Not differentiable."""
    if AVX512 and has_onednn(inputs) and inputs.numel() and weight.numel():
        product: torch.Tensor = torch.ops.mkldnn._linear_pointwise(
            inputs, weight.contiguous(), bias, "none", [], ""
        )
        return product
    return torch.nn.functional.linear(inputs, weight, bias)


def reuse_freed_memory() -> None:
    """Have glibc keep freed activations for the next batch, as fresh pages cost a fifth of the time."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 1 << 30)
        libc.mallopt(mmap_threshold, 1 << 29)
