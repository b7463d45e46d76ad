"""A kernel is used only once it has matched torch on the device at hand."""

from collections.abc import Callable

import torch

from datastore.progress import say


def passes(agrees: Callable[[], bool], device: torch.device) -> bool:
    try:
        if agrees():
            return True
        reason = "its answers differ from torch's"
    except Exception as error:  # Triton may be absent, or lack a C compiler or support for this GPU.
        reason = f"{type(error).__name__}: {error}"
    say(f"A fused search kernel failed its check on {device} ({reason}). Using slower torch code instead.")
    return False
