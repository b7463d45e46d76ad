"""Search an index that is larger than memory, with the answers it would give in memory."""

import mmap
import struct
import threading
from pathlib import Path
from typing import Any

import faiss
import numpy as np

from index.blocks import list_views
from index.recipe import BLOCK, Compressed, Recipe


def open_on_disk(file: Path, recipe: Recipe, memory: int) -> tuple[Any, Any]:
    """The index, to read and set its effort, and the object whose `search` reads the file as needed."""
    if isinstance(recipe, Compressed):
        on_disk = ListsOnDisk(file, recipe, memory)
        return on_disk.index, on_disk
    index = faiss.read_index(str(file), faiss.IO_FLAG_MMAP_IFC)
    return index, index


class ListsOnDisk:
    """FAISS cannot map FastScan lists, so those that a search needs are copied in, a part at a time.

    The file ends with its lists. Each is its row count, ids, byte count and codes; counts take 8 bytes.
    """

    def __init__(self, file: Path, recipe: Compressed, memory: int) -> None:
        self.memory = memory
        with file.open("rb") as stream:
            mapped = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        heading = b"ilbl" + struct.pack("<4q", recipe.lists, -1, BLOCK, BLOCK * recipe.slices // 2)
        at, data = mapped.find(heading) + len(heading), np.frombuffer(mapped, np.uint8)
        self.index = faiss.deserialize_index(np.pad(data[:at], (0, 16 * recipe.lists)))  # with empty lists
        self._ivf = faiss.downcast_index(self.index.index)
        self._lock = threading.Lock()
        self._ids: list[np.ndarray] = []
        self._codes: list[np.ndarray] = []
        for _ in range(recipe.lists):
            for column, itemsize in ((self._ids, 8), (self._codes, 1)):
                size = itemsize * int(data[at : at + 8].view(np.int64)[0])
                column.append(data[at + 8 : at + 8 + size])
                at += 8 + size

    def search(self, queries: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """As FAISS's search: (n, k) distances and ids."""
        ivf, sign = self._ivf, 1 if self._ivf.metric_type == faiss.METRIC_L2 else -1
        points = self.index.chain.at(0).apply(queries)
        coarse, probed = ivf.quantizer.search(points, ivf.nprobe)
        distances = np.full((len(queries), k), sign * np.inf, np.float32)
        ids = np.full((len(queries), k), -1, np.int64)
        for part in self._parts(np.unique(probed)):
            # A query is given all its lists, of which those outside the part are empty, because FAISS
            # rounds its distances on a scale that depends on them all.
            asking = np.flatnonzero(np.isin(probed, part).any(axis=1))
            with self._lock:
                self._load(part)
                new_distances, new_ids = ivf.search_preassigned(
                    points[asking], k, probed[asking], coarse[asking]
                )
            new_distances[new_ids < 0] = sign * np.inf
            both_distances = np.hstack([distances[asking], new_distances])
            best = np.argsort(sign * both_distances, axis=1, kind="stable")[:, :k]
            distances[asking] = np.take_along_axis(both_distances, best, axis=1)
            ids[asking] = np.take_along_axis(np.hstack([ids[asking], new_ids]), best, axis=1)
        return distances, ids

    def _parts(self, numbers: np.ndarray) -> list[np.ndarray]:
        """Lists in groups of about a quarter of the memory allowed."""
        sizes = np.cumsum([self._ids[number].size + self._codes[number].size for number in numbers])
        return np.split(numbers, np.flatnonzero(np.diff(sizes // (self.memory // 4 + 1))) + 1)

    def _load(self, numbers: np.ndarray) -> None:
        """Make these the only lists in memory."""
        lists = faiss.BlockInvertedLists(self._ivf.nlist, self._ivf.bbs, self._ivf.bbs * self._ivf.code_size)
        self._ivf.replace_invlists(lists, True)
        lists.this.disown()
        for number in numbers.tolist():
            if rows := self._ids[number].size // 8:
                lists.resize(number, rows)
                ids, codes = list_views(self._ivf, number)
                ids.view(np.uint8)[:], codes.ravel()[:] = self._ids[number], self._codes[number]
