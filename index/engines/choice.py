"""Whether to search exactly or through the index."""

import torch

# At 400 TFLOP/s, a query against keys of this size takes 10 µs, and so should one through the index on the
# same GPU. Both are estimates for an H100.
MAX_KEY_BYTES = 4 * 10**9
WORKING_BYTES = 4 << 30


def room_for_keys(device: torch.device) -> int:
    """Bytes of a GPU that keys may occupy, leaving space for the search itself and the model's logits."""
    free, _ = torch.cuda.mem_get_info(device)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return max(0, int(0.8 * (free + cached)) - WORKING_BYTES)


def exact_is_quicker(rows: int, dimension: int, device: torch.device) -> bool:
    """True on a GPU that can hold the keys. A query costs one operation for each of their bytes."""
    return device.type == "cuda" and 2 * rows * dimension <= min(MAX_KEY_BYTES, room_for_keys(device))
