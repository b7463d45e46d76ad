"""Whether to search exactly or through the index."""

import torch

# A data-centre GPU multiplies float16 at 100 TFLOP/s or more, which at this size is 1,600 queries a second:
# about what FAISS manages on a CPU at k = 1024. An H100 is five times as quick.
MAX_KEY_BYTES = 60 * 10**9
WORKING_BYTES = 4 << 30


def room_for_keys(device: torch.device) -> int:
    """Bytes of a GPU that keys may occupy, leaving space for the search itself and the model's logits."""
    free, _ = torch.cuda.mem_get_info(device)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return max(0, int(0.8 * (free + cached)) - WORKING_BYTES)


def exact_is_quicker(rows: int, dimension: int, device: torch.device) -> bool:
    """True on a GPU that can hold the keys. A query costs one operation for each of their bytes."""
    return device.type == "cuda" and 2 * rows * dimension <= min(MAX_KEY_BYTES, room_for_keys(device))
