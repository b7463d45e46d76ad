"""How much of a text also stands in the store. Leakage is the usual cause of results that look too good."""

import numpy as np

RUN = 13
"""Tokens in a row that must be shared. A repeated token counts once, as indentation is no leakage."""
_CHUNK, _FILTER_BITS = 1 << 20, 24


def overlapping(values: np.ndarray, stored: np.ndarray) -> np.ndarray:
    """(n,) bool: which of (n,) values lie in a run of RUN that the stored values also have."""
    changes = _changes(values)
    if changes.sum() < RUN:
        return np.zeros(len(values), bool)
    wanted, places = np.unique(_run_hashes(values[changes]), return_inverse=True)
    found = np.zeros(len(wanted), bool)
    # A bit table turns away nearly all of the store's runs before the slower exact lookup.
    possible = np.zeros(1 << _FILTER_BITS, bool)
    possible[wanted >> np.uint64(64 - _FILTER_BITS)] = True
    chunk = stored[:0]
    for start in range(0, len(stored), _CHUNK):
        chunk = np.concatenate([chunk[-RUN:], stored[start : start + _CHUNK]])
        chunk = chunk[_changes(chunk)]
        hashes = _run_hashes(chunk)
        hashes = hashes[possible[hashes >> np.uint64(64 - _FILTER_BITS)]]
        nearest = np.searchsorted(wanted, hashes).clip(max=len(wanted) - 1)
        found[nearest[wanted[nearest] == hashes]] = True
    return np.convolve(found[places], np.ones(RUN, np.int8))[changes.cumsum() - 1] > 0


def _changes(values: np.ndarray) -> np.ndarray:
    """(n,) bool: the values that differ from the one before."""
    return np.diff(values, prepend=-1) != 0


def _run_hashes(values: np.ndarray) -> np.ndarray:
    """(n - RUN + 1,) uint64."""
    tokens = values.astype(np.uint64)
    hashes = np.zeros(max(len(tokens) - RUN + 1, 0), np.uint64)
    for offset in range(RUN):
        hashes += tokens[offset : offset + len(hashes)]
        hashes *= np.uint64(0x9E3779B97F4A7C15)
    return hashes
