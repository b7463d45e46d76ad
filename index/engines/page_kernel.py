"""The Triton kernel of IVF search: codes are decoded straight into a matrix product, and never reach memory.

This module needs Triton, so it is imported only when a GPU is about to use it.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from index.engines.pages import Pages, Products

MOST_ROWS, DEPTH = 128, 64
LAUNCH = {"num_warps": 4, "num_stages": 3}


@triton.jit
def decode_and_multiply(
    weights: tl.tensor,
    constants: tl.tensor,
    first_slots: tl.tensor,
    groups: tl.tensor,
    owners: tl.tensor,
    parts: tl.tensor,
    numbers: tl.tensor,
    codes: tl.tensor,
    words: tl.tensor,
    biases: tl.tensor,
    scores: tl.tensor,
    PAGE: tl.constexpr,
    BYTES: tl.constexpr,
    WORD: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    product = tl.program_id(0) // (PAGE // ROWS)
    in_page = tl.program_id(0) % (PAGE // ROWS) * ROWS + tl.arange(0, ROWS)
    rows = tl.load(numbers + product) * PAGE + in_page
    pairs = tl.load(groups + tl.load(owners + product) * GROUP + tl.arange(0, GROUP))
    sums = tl.zeros((ROWS, GROUP), tl.float32)
    for first in range(0, BYTES, STEP):
        places, depths = (
            first + tl.arange(0, STEP)[None, :],
            first * WORD + tl.arange(0, STEP * WORD)[:, None],
        )
        values = tl.load(codes + rows[:, None] * BYTES + places, places < BYTES, 0)
        starts = (256 * tl.minimum(places, BYTES - 1) + values.to(tl.int32)) * WORD
        decoded = tl.load(words + starts[:, :, None] + tl.arange(0, WORD)[None, None, :])
        part = tl.load(weights + pairs[None, :] * (BYTES * WORD) + depths, depths < BYTES * WORD, 0.0)
        sums = tl.dot(tl.reshape(decoded, (ROWS, STEP * WORD)), part, sums)
    sums += tl.load(biases + rows)[:, None] + tl.load(constants + pairs)[None, :]
    slots = tl.load(first_slots + pairs) + tl.load(parts + product)
    tl.store(scores + slots[None, :] * PAGE + in_page[:, None], sums)


def fused_products(pages: Pages, work: Products, scores: Tensor) -> None:
    """As `torch_products`."""
    rows, word = math.gcd(pages.size, MOST_ROWS), pages.words.shape[1]
    with torch.cuda.device_of(scores):
        decode_and_multiply[(len(work.numbers) * pages.size // rows,)](
            *(*work, pages.codes, pages.words, pages.biases, scores),
            *(pages.size, pages.codes.shape[2], word, work.groups.shape[1], rows, max(1, DEPTH // word)),
            **LAUNCH,
        )
