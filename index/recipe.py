"""Choose the kind of index from the rows, their width and the memory budget."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import faiss

from datastore.errors import UserError
from datastore.progress import human_bytes
from index.config import Metric

FAISS_METRICS = {"l2": faiss.METRIC_L2, "ip": faiss.METRIC_INNER_PRODUCT}
FLAT_ROWS = 10_000
SMALL_ROWS = 50_000
BLOCK = 32
"""FastScan keeps the codes of a list in blocks of this many rows."""
SAMPLE_BYTES = 4 << 30


@dataclass(frozen=True)
class Compressed:
    """Keys reduced to `width` dimensions and sorted into `lists`, with four bits for each of `slices`."""

    width: int
    lists: int
    slices: int
    residual: bool = True

    @property
    def factory(self) -> str:
        return f"PCAR{self.width},IVF{self.lists},PQ{self.slices}x4fs{'r' if self.residual else ''}"

    def size(self, rows: int, dimension: int) -> int:
        """An upper bound on the bytes of the index in memory."""
        code = self.slices // 2
        table = 64 * self.slices if self.residual else 0
        per_list = 4 * self.width + table + BLOCK * code + 16  # with its centroid, padding and sizes
        return rows * (code + 8) + self.lists * per_list + 4 * self.width * (dimension + 17) + 1024

    def sample_rows(self, dimension: int) -> int:
        return max(self.lists, min(max(64 * self.lists, 8192), SAMPLE_BYTES // (2 * dimension)))


@dataclass(frozen=True)
class Custom:
    """Any other factory string, which FAISS itself trains and fills."""

    factory: str

    def new_index(self, dimension: int, metric: Metric) -> Any:
        with self.blamed():
            index = faiss.index_factory(dimension, self.factory, FAISS_METRICS[metric])
            if (ivf := faiss.try_extract_index_ivf(index)) and not ivf.nlist:
                raise RuntimeError("it has no lists")
            if isinstance(ivf := ivf and faiss.downcast_index(ivf), faiss.IndexIVFPQ):
                # It takes minutes, and only renumbers the codes for a filter that is off by default.
                ivf.do_polysemous_training = False
        return index

    def size(self, rows: int, dimension: int) -> int:
        """An estimate of the bytes of the index in memory."""
        index = self.new_index(dimension, "l2")
        ivf = faiss.try_extract_index_ivf(index)
        return rows * _row_bytes(index) + (4 * ivf.nlist * ivf.d if ivf else 0) + 64

    def sample_rows(self, dimension: int) -> int:
        index = self.new_index(dimension, "l2")
        ivf = faiss.try_extract_index_ivf(index)
        lists = ivf.nlist if ivf else 0
        return max(lists, min(max(64 * lists, 65_536), SAMPLE_BYTES // (4 * dimension)))

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Turn FAISS's objections into the user's error."""
        try:
            yield
        except RuntimeError as error:
            reason = re.sub(r"^Error in .*? at \S+:\d+: (Error: '.*?' failed: )?", "", str(error), flags=re.S)
            raise UserError(
                f"FAISS cannot build --factory {self.factory} over these keys: {reason.strip()}. "
                "Correct it, or leave --factory out to have one chosen."
            ) from error


Recipe = Compressed | Custom


def _row_bytes(index: Any) -> int:
    index = faiss.downcast_index(index)
    if isinstance(index, faiss.IndexPreTransform):
        return _row_bytes(index.index)
    if isinstance(index, faiss.IndexIDMap):
        return _row_bytes(index.index) + 8
    if isinstance(index, faiss.IndexRefine):
        return _row_bytes(index.base_index) + _row_bytes(index.refine_index)
    if isinstance(index, faiss.IndexHNSW):
        return _row_bytes(index.storage) + 4 * int(index.hnsw.nb_neighbors(0)) + 16
    if isinstance(index, faiss.IndexIVF):
        return int(index.code_size) + 8
    with suppress(RuntimeError):
        return int(index.sa_code_size())
    return 4 * int(index.d)


def takes_rows_once(factory: str) -> bool:
    """Some graphs are built from all their rows at once, and cannot be extended."""
    return bool(re.search("NSG|NNDescent", factory))


def parse(factory: str, dimension: int) -> Recipe:
    if match := re.fullmatch(r"PCAR(\d+),IVF(\d+),PQ(\d+)x4fs(r?)", factory):
        width, lists, slices = map(int, match.groups()[:3])
        if lists and 0 < slices <= width <= dimension and slices % 2 == 0 and width % slices == 0:
            return Compressed(width, lists, slices, residual=bool(match[4]))
    return Custom(factory)


def candidates(rows: int, dimension: int) -> Iterator[Recipe]:
    """The recipes that suit a store, best first."""
    if rows <= FLAT_ROWS or dimension < 2:
        yield Custom("Flat")
    if rows < 256 or dimension < 2:
        return
    lists = 2 ** round(math.log2(0.6 * math.sqrt(rows)))

    def compressed(slices: int, most_width: int, residual: bool) -> Compressed:
        slices = min(slices, dimension // 2 * 2)
        return Compressed(min(most_width, dimension) // slices * slices, lists, slices, residual)

    # Residuals cost a table of distances for each list scanned, which in a small store is most of a search.
    # Longer codes make up for their absence, if the keys are wide enough to fill them.
    if rows <= SMALL_ROWS and dimension >= 384:
        yield compressed(192, 576, residual=False)
    for slices in (128, 96, 64, 48, 32, 16):
        yield compressed(slices, 4 * slices, residual=True)


def choose(rows: int, dimension: int, budget: int, factory: str | None = None) -> Recipe:
    """The best recipe within `budget` bytes, or the one that `factory` names."""
    recipes = list(candidates(rows, dimension)) if factory is None else [parse(factory, dimension)]
    for recipe in recipes:
        if isinstance(recipe, Compressed) and rows < max(recipe.lists, 16):
            raise UserError(
                f"--factory {factory} needs {max(recipe.lists, 16):,} rows to train on, and there are "
                f"{rows:,}. Ask for fewer lists, or leave --factory out to have one chosen."
            )
        if recipe.size(rows, dimension) <= budget:
            return recipe
    least = min(recipes, key=lambda recipe: recipe.size(rows, dimension))
    raise over_budget(least.factory, least.size(rows, dimension), budget)


def over_budget(factory: str, size: int, budget: int) -> UserError:
    unit = min((len(str(size)) - 2) // 3, 4)
    enough = f"{-(-size // 1000**unit)}{' KMGT'[unit].strip()}"
    return UserError(
        f"The index needs a minimum of {human_bytes(size)}, as {factory}, and the memory budget is "
        f"{human_bytes(budget)}. Give --memory {enough} or more, or use --exact, which needs no index."
    )
