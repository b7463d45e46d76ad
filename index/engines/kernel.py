"""The Triton kernel: a tile of scores is filtered while still in registers, and never reaches memory.

This module needs Triton, so it is imported only when a GPU is about to use it.
"""

import torch
import triton
import triton.language as tl

from index.engines.scoring import Block, Probes
from index.engines.shortlist import Shortlist

# Two such programs fit on one H100 multiprocessor, so that one multiplies while the other filters.
TILE = {"QUERIES": 128, "KEYS": 128, "DEPTH": 64}
LAUNCH = {"num_warps": 4, "num_stages": 3}


# Nothing is specialised on what varies between launches, so the code that passed the self-check is what runs.
@triton.jit(
    do_not_specialize=["query_count", "key_count", "first_id", "capacity"],
    do_not_specialize_on_alignment=["scales", "biases"],
)
def filter_products(
    weights: tl.tensor,
    scales: tl.tensor,
    keys: tl.tensor,
    biases: tl.tensor,
    bounds: tl.tensor,
    counts: tl.tensor,
    candidates: tl.tensor,
    query_count: tl.int32,
    key_count: tl.int32,
    first_id: tl.int64,
    capacity: tl.int32,
    WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    # Neighbouring programs share their keys, which are then read from memory once.
    query_tiles = tl.cdiv(query_count, QUERIES)
    rows = tl.program_id(0) % query_tiles * QUERIES + tl.arange(0, QUERIES)
    first_key = tl.program_id(0) // query_tiles * KEYS
    columns, depths = tl.arange(0, KEYS), tl.arange(0, DEPTH)
    # Tiles at the edge read the last row again, which keeps masks out of the loop.
    safe_rows = tl.minimum(rows, query_count - 1)
    safe_columns = tl.minimum(columns, key_count - 1 - first_key)
    left = weights + safe_rows[:, None] * WIDTH + depths[None, :]
    right = keys + first_key.to(tl.int64) * WIDTH + safe_columns[None, :] * WIDTH + depths[:, None]
    products = tl.zeros((QUERIES, KEYS), tl.float32)
    for depth in range(0, WIDTH, DEPTH):
        if WIDTH % DEPTH == 0:
            products = tl.dot(tl.load(left + depth), tl.load(right + depth), products)
        else:
            inside = depths < WIDTH - depth
            left_part = tl.load(left + depth, inside[None, :], 0.0)
            products = tl.dot(left_part, tl.load(right + depth, inside[:, None], 0.0), products)

    bias = tl.load(biases + first_key + columns, first_key + columns < key_count, float("inf"))
    scores = products * tl.load(scales + safe_rows)[:, None] + bias[None, :]
    bound = tl.load(bounds + rows, rows < query_count, -float("inf"))
    # Few scores pass, so each turn takes the best one left in every row.
    best = tl.min(scores, axis=1)
    while tl.max((best < bound).to(tl.int32)) > 0:
        passed = best < bound
        slot = tl.atomic_add(counts + rows, 1, passed, sem="relaxed")
        column = tl.min(tl.where(scores == best[:, None], columns[None, :], KEYS), axis=1)
        bits = best.to(tl.int32, bitcast=True)
        ordered = bits ^ ((bits >> 31) & 0x7FFFFFFF)
        candidate = (ordered.to(tl.int64) << 32) | (first_id + (first_key + column).to(tl.int64))
        tl.store(candidates + rows.to(tl.int64) * capacity + slot, candidate, passed & (slot < capacity))
        bound = tl.where(passed & (slot >= capacity), -float("inf"), bound)
        scores = tl.where(columns[None, :] == column[:, None], float("inf"), scores)
        best = tl.min(scores, axis=1)


def append_passing(shortlist: Shortlist, probes: Probes, block: Block) -> None:
    """Append every score below its row's bound. A count left above the capacity means that some were lost."""
    (queries, width), keys = probes.weights.shape, len(block.keys)
    grid = (triton.cdiv(queries, TILE["QUERIES"]) * triton.cdiv(keys, TILE["KEYS"]),)
    with torch.cuda.device_of(block.keys):
        filter_products[grid](
            *(probes.weights, probes.scales, block.keys, block.biases),
            *(shortlist.bounds, shortlist.counts, shortlist.candidates),
            *(queries, keys, block.start, shortlist.capacity, width),
            **TILE,
            **LAUNCH,
        )
