"""How FAISS's FastScan lists hold 4-bit codes: in blocks of rows, interleaved for vector instructions."""

from typing import Any

import faiss
import numpy as np
import torch
from torch import Tensor


def list_views(ivf: Any, number: int) -> tuple[np.ndarray, np.ndarray]:
    """Writable views of a list that is not empty: its (n,) int64 ids, and its codes as (rows, bytes) uint8.

    A FastScan list has rows to the end of its last block, which are packed.
    """
    lists, rows, block = ivf.invlists, ivf.invlists.list_size(number), getattr(ivf, "bbs", 1)
    codes = faiss.rev_swig_ptr(lists.get_codes(number), -(-rows // block) * block * ivf.code_size)
    return faiss.rev_swig_ptr(lists.get_ids(number), rows), codes.reshape(-1, ivf.code_size)


def pack(codes: Tensor, block: int) -> Tensor:
    """Interleave whole blocks of (n, bytes) uint8 codes, low nibble first.

    Of each 32 rows, 0 to 15 go in low nibbles and the rest in high ones, in the order 0, 8, 1, 9, ...
    """
    rows = codes.view(-1, block // 32, 2, 2, 8, codes.shape[1])
    return _swap_nibbles(rows, 2).permute(0, 5, 1, 2, 4, 3).reshape(codes.shape)


def unpack(packed: Tensor, block: int) -> Tensor:
    columns = packed.view(-1, packed.shape[1], block // 32, 2, 8, 2)
    return _swap_nibbles(columns, 3).permute(0, 2, 3, 5, 4, 1).reshape(packed.shape)


def _swap_nibbles(pairs: Tensor, axis: int) -> Tensor:
    """Of each two bytes along an axis, the first gets both low nibbles and the second both high ones."""
    first, second = pairs.unbind(axis)
    return torch.stack([(first & 15) | (second << 4), (first >> 4) | (second & 240)], axis)
