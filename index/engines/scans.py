"""Two ways to pass a block of keys through a shortlist, and the check that they agree."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from index.engines.scoring import Block, Probes
from index.engines.shortlist import MISSING, Shortlist
from index.engines.trust import passes

# The last argument is how many scores may be held at once.
Scan = Callable[[Shortlist, Probes, Block, int], None]

MAX_LAUNCH_KEYS = 1 << 21


def torch_scan(shortlist: Shortlist, probes: Probes, block: Block, tile_scores: int) -> None:
    for tile in block.split(max(1, tile_scores // len(probes.weights))):
        shortlist.offer(probes.scores(tile), tile.start)


def fused_scan(shortlist: Shortlist, probes: Probes, block: Block, tile_scores: int) -> None:
    """Launch the kernel on growing slabs, each short enough to add about k candidates to a row."""
    from index.engines.kernel import append_passing

    # The kernel needs bounds to filter by, and torch finds the first.
    done = max(0, shortlist.capacity - shortlist.seen)
    torch_scan(shortlist, probes, block.part(0, done), tile_scores)
    while done < len(block.keys):
        slab = block.part(done, min(shortlist.seen // 2, MAX_LAUNCH_KEYS))
        before = shortlist.counts.clone()
        append_passing(shortlist, probes, slab)
        shortlist.seen += len(slab.keys)
        done += len(slab.keys)
        if shortlist.counts.max() > shortlist.capacity:
            _redo_overflowed(shortlist, before, probes, slab, tile_scores)
        shortlist.tighten()


def _redo_overflowed(
    shortlist: Shortlist, before: Tensor, probes: Probes, slab: Block, tile_scores: int
) -> None:
    """Take back what the kernel appended to rows that ran out of room, and search the slab again in torch."""
    rows = (shortlist.counts > shortlist.capacity).nonzero().flatten()
    appended = torch.arange(shortlist.capacity, device=rows.device) >= before[rows, None]
    shortlist.candidates[rows] = shortlist.candidates[rows].masked_fill(appended, MISSING)
    shortlist.counts[rows] = before[rows]
    again = Shortlist(len(rows), shortlist.k, rows.device)
    torch_scan(again, probes.take(rows), slab, tile_scores)
    shortlist.merge(rows, again.best())


def _scans_agree(device: torch.device, dimension: int) -> bool:
    """Small whole numbers multiply without rounding, so the two must agree to the bit, ties included."""
    draw = functools.partial(torch.randint, generator=torch.Generator().manual_seed(0))
    queries, rows, k = 150, 3001, 8
    scales = (2.0 ** draw(-1, 2, (queries, 1))).to(device)
    probes = Probes(draw(-4, 5, (queries, dimension)).to(device, torch.float16), scales, 0 * scales)
    keys = draw(-4, 5, (rows, dimension)).to(device, torch.float16)
    keys[2000:2800] = -probes.weights[0]  # More copies of a near key than a shortlist holds.
    block = Block(3 << 30, keys, draw(0, 9, (rows,)).to(device, torch.float32))
    fused, plain = Shortlist(queries, k, device), Shortlist(queries, k, device)
    fused_scan(fused, probes, block, 1 << 20)
    torch_scan(plain, probes, block, 1 << 20)
    return torch.equal(fused.best(), plain.best())


@functools.cache
def trusted_scan(device: torch.device, dimension: int) -> Scan:
    """The fused scan of float16 keys if it gives the same answers as torch on this device, else torch's."""
    return fused_scan if passes(lambda: _scans_agree(device, dimension), device) else torch_scan
