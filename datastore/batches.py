"""Arrange windows into batches with little padding: longest first, and packed where that is allowed."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from datastore.windows import IGNORED, OPENS, SOURCE, Span


class Batch(NamedTuple):
    inputs: dict[str, np.ndarray]
    """(batch, length) int64 model inputs. An encoder-decoder's `labels` stand for its decoder's."""
    picks: np.ndarray
    """(n,) where the keys are among the decoder's flattened positions."""
    rows: np.ndarray
    """(n,) the row of the span that each pick gives."""


def causal_batches(span: Span, budget: int, bos: int | None, pack: bool) -> Iterator[Batch]:
    """Batches of at most `budget` tokens, or of one window. Padding is on the right, where no key sees it."""
    edges = span.window_edges()
    starts = span.starts[edges[:-1]]
    lengths = span.positions[edges[1:] - 1] - starts  # a window's last value is never read
    for lines in _fill_lines(lengths, budget, pack):
        windows = np.array([window for line in lines for window in line])
        width = int(lengths[windows[0]])
        slots = np.array([slot for n, line in enumerate(lines) for slot in _slots(lengths[line], n * width)])
        sizes, sources = lengths[windows], starts[windows]
        ids = _place(span.tokens["id"][_ranges(sources, sizes)], slots, sizes, (len(lines), width), 0)
        if bos is not None:
            ids.flat[slots[span.tokens["flags"][sources] & OPENS == 0]] = bos
        inputs = {"input_ids": ids}
        if len(windows) > len(lines):
            inputs["position_ids"] = _place(_ranges(0 * sizes, sizes), slots, sizes, ids.shape, 0)
        yield _batch(inputs, span, edges, windows, slots - sources - 1)


def pair_batches(span: Span, budget: int) -> Iterator[Batch]:
    """Batches of sources and targets for an encoder-decoder, of about `budget` tokens in all."""
    edges = span.window_edges()
    starts, stops = span.starts[edges[:-1]], span.positions[edges[1:] - 1] + 1
    before = np.append(0, np.cumsum(span.tokens["flags"] & SOURCE != 0))
    source_lengths = before[stops] - before[starts]
    target_starts = starts + source_lengths
    target_lengths = stops - target_starts
    for windows in _split_evenly(np.arange(len(starts)), np.stack([source_lengths, target_lengths]), budget):
        sources = _pad(span.tokens["id"], starts[windows], source_lengths[windows])
        labels = _pad(span.tokens["id"], target_starts[windows], target_lengths[windows])
        inputs = {"input_ids": sources.clip(min=0), "attention_mask": sources != IGNORED, "labels": labels}
        slots = np.arange(len(windows)) * labels.shape[1]
        yield _batch(inputs, span, edges, windows, slots - target_starts[windows])


def _fill_lines(lengths: np.ndarray, budget: int, pack: bool) -> Iterator[list[list[int]]]:
    """For each batch, the windows on each of its lines. The shortest windows fill the gaps."""
    sizes = lengths.tolist()
    waiting = deque(np.argsort(-lengths, kind="stable").tolist())
    while waiting:
        width, lines = sizes[waiting[0]], []
        for _ in range(max(1, budget // width)):
            if not waiting or (not pack and 2 * sizes[waiting[0]] < width):
                break
            line = [waiting.popleft()]
            room = width - sizes[line[0]]
            while pack and waiting and sizes[waiting[-1]] <= room:
                line.append(waiting.pop())
                room -= sizes[line[-1]]
            lines.append(line)
        yield lines


def _split_evenly(windows: np.ndarray, lengths: np.ndarray, budget: int) -> Iterator[np.ndarray]:
    """Halve a group along the side, source or target, that pads the most, until it fits. lengths: (2, n)."""
    own = lengths[:, windows]
    longest = own.max(axis=1)
    if len(windows) == 1 or len(windows) * longest.sum() <= budget:
        yield windows
        return
    side = np.argmax(longest - own.mean(axis=1))
    for half in np.array_split(windows[np.argsort(own[side], kind="stable")], 2):
        yield from _split_evenly(half, lengths, budget)


def _batch(
    inputs: dict[str, np.ndarray], span: Span, edges: np.ndarray, windows: np.ndarray, shifts: np.ndarray
) -> Batch:
    """shifts: (windows,) from a value's position in the span to its key's position in the batch."""
    counts = edges[windows + 1] - edges[windows]
    rows = _ranges(edges[windows], counts)
    return Batch(inputs, span.positions[rows] + np.repeat(shifts, counts), rows)


def _slots(sizes: np.ndarray, first: int) -> np.ndarray:
    return first + np.cumsum(sizes) - sizes


def _ranges(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """range(start, start + size) for each pair, joined."""
    return np.arange(sizes.sum()) + np.repeat(starts - _slots(sizes, 0), sizes)


def _place(
    values: np.ndarray, slots: np.ndarray, sizes: np.ndarray, shape: tuple[int, ...], fill: int
) -> np.ndarray:
    placed = np.full(shape, fill, np.int64)
    placed.reshape(-1)[_ranges(slots, sizes)] = values
    return placed


def _pad(ids: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    width = int(sizes.max())
    return _place(
        ids[_ranges(starts, sizes)], np.arange(len(sizes)) * width, sizes, (len(sizes), width), IGNORED
    )
