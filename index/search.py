"""Find the rows nearest to queries: by index, by index and then true keys, or exactly."""

import functools
import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import faiss
import numpy as np
import torch
from torch import Tensor

from datastore.config import Location
from datastore.errors import UserError
from datastore.ranks import Ranks
from datastore.reader import Table, open_table
from index.config import Metric, SearchOptions, memory_budget
from index.engines.choice import exact_is_quicker
from index.engines.exact import ExactSearch
from index.engines.ivf import TorchIVF
from index.engines.queries import checked
from index.engines.split import SplitSearch
from index.engines.streaming import numbered
from index.ondisk import open_on_disk
from index.recipe import parse
from index.record import IndexRecord, is_whole, load_record, reading

RESCORE_BYTES = 32 << 20

# From (n, d) queries, which it checks, and k to (n, k) distances and ids, on any device.
Engine = Callable[[Tensor, int], tuple[Tensor, Tensor]]


class Neighbours(NamedTuple):
    """(queries, k) each, nearest first. A missing neighbour has distance +inf, id -1 and value 0."""

    distances: Tensor
    """float32: squared L2, or minus the inner product."""
    ids: Tensor
    """int64 row numbers."""
    values: Tensor
    """int64 token ids."""


class Searcher:
    """Searches one store, from any number of threads. `identity` changes whenever its index does."""

    def __init__(
        self,
        store: Location | Table,
        options: SearchOptions = SearchOptions(),  # noqa: B008 (it is frozen)
        device: torch.device | None = None,
    ) -> None:
        self.table = store if isinstance(store, Table) else open_table(store)
        self.options = options
        self._location = str(store.folder) if isinstance(store, Table) else os.fspath(store)
        self.device = numbered(torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu")))
        self._folder = self.table.indexes / options.index
        record = load_record(self._folder)
        self.metric: Metric = options.metric or (record.metric if record else "l2")
        self._description: dict[str, Any] = {"mode": "exact", "factory": None, "nprobe": None, "recall": None}
        problem = self._problem(record)
        if problem and not options.exact:
            raise UserError(f"{problem}. Run `{self._command(record)}`, or pass --exact.")
        usable = None if problem else record
        self.identity = usable.checksum if usable else f"{self.table.manifest.identity()}-{self.metric}"
        self._engine = self._index_engine(usable) if usable and self._wants_index() else self._exact_engine()
        self.values = torch.from_numpy(self.table.values).to(self.device)

    def describe(self) -> dict[str, Any]:
        """How it searches: `mode` (index, rescored or exact), `metric`, `factory`, `nprobe` and `recall`."""
        return self._description | {"metric": self.metric}

    def search(self, queries: Tensor | np.ndarray, k: int | None = None) -> Neighbours:
        """The min(k, rows) neighbours of (n, d) queries, on the queries' device."""
        if not isinstance(queries, Tensor):
            queries = torch.from_numpy(np.array(queries, np.float32, order="C"))
        k = min(self.options.k if k is None else k, self.table.rows)
        if queries.shape[:1] == (0,):
            checked(queries, self.table.dimension, k, queries.device)
            nothing = torch.empty((0, k), device=queries.device)
            return Neighbours(nothing, nothing.long(), nothing.long())
        distances, ids = self._engine(queries, k)
        if self._description["mode"] == "rescored":
            distances, ids = self._rescore(queries.detach().float(), ids.to(queries.device))
        values = self.values.take(ids.to(self.device)).to(queries.device).long()
        distances, ids = distances.to(queries.device), ids.to(queries.device)
        if (ids[:, -1] < 0).any():
            distances, values = distances.masked_fill(ids < 0, torch.inf), values.masked_fill(ids < 0, 0)
        return Neighbours(distances, ids, values)

    @contextmanager
    def shared_by(self, ranks: Ranks) -> Iterator[None]:
        """In this block, ranks that search exactly each hold only a share of the keys.

        Every rank must enter it, and exchange nothing else with the others until it has left.
        """
        if ranks.count == 1 or not all(ranks.numbers(int(self._description["mode"] == "exact"))):
            yield
            return
        split = SplitSearch(self.table, self.metric, ranks)
        self._engine = split.search
        try:
            yield
            split.finish()
        finally:
            self._engine = self._exact_engine()

    def _problem(self, record: IndexRecord | None) -> str | None:
        """Why the index cannot be searched, if it cannot."""
        index = f"The index '{self.options.index}'"
        if record is None:
            return f"{self._location} has no index named '{self.options.index}'"
        if record.metric != self.metric:
            return f"{index} was built for --metric {record.metric}, not {self.metric}"
        if not record.fits(self.table):
            return f"{index} was built from other rows than the store now holds"
        if record.rows < self.table.rows:
            return f"{index} lacks the {self.table.rows - record.rows:,} rows that were appended to the store"
        if not is_whole(self._folder, record):
            return f"{self._folder}/{record.file} is missing or has the wrong size"
        return None

    def _command(self, record: IndexRecord | None) -> str:
        """The command that makes the index that was asked for."""
        name = [] if self.options.index == "default" else [f"--name={self.options.index}"]
        metric = [] if self.metric == "l2" else [f"--metric={self.metric}"]
        flags = record.flags if record and record.metric == self.metric else metric
        return shlex.join(["build-index", self._location, *name, *flags])

    def _wants_index(self) -> bool:
        """A GPU may search exactly sooner, and does unless the options are about the index."""
        if self.options.exact:
            return False
        named = self.options.nprobe is not None or self.options.index != "default"
        return named or not exact_is_quicker(self.table.rows, self.table.dimension, self.device)

    def _exact_engine(self) -> Engine:
        return ExactSearch(self.table, self.metric, self.device).search

    def _index_engine(self, record: IndexRecord) -> Engine:
        memory, dimension = memory_budget(self.options.index_memory), self.table.dimension
        with reading(self._folder, record.file) as file:
            if record.bytes > memory:
                index, searched = open_on_disk(file, parse(record.factory, dimension), memory)
            else:
                index = searched = faiss.read_index(str(file))
        ivf = faiss.try_extract_index_ivf(index)
        if ivf and self.options.nprobe:
            ivf.nprobe = min(self.options.nprobe, ivf.nlist)
        nprobe = ivf.nprobe if ivf else None
        self._description = {
            "mode": "rescored" if self.options.rescore else "index",
            "factory": record.factory,
            "nprobe": nprobe,
            "recall": record.recall if nprobe == record.nprobe else None,
        }
        on_gpu = self.device.type == "cuda" and searched is index and TorchIVF.supports(index)
        if on_gpu and TorchIVF.fits(index, self.device):
            return functools.partial(TorchIVF(index, self.device).search, nprobe=ivf.nprobe)

        def search(queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
            queries = checked(queries, dimension, k, torch.device("cpu"))
            distances, ids = map(torch.from_numpy, searched.search(queries.numpy(), k))
            return distances.neg_() if record.metric == "ip" else distances.clamp_(min=0), ids

        return search

    def _rescore(self, queries: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The true distances to (n, k) rows, and the rows, sorted by them."""
        step = max(1, RESCORE_BYTES // (4 * ids.shape[1] * self.table.dimension))
        pieces = []
        for some, rows in zip(queries.split(step), ids.split(step), strict=True):
            distinct, places = rows.clamp(min=0).unique(return_inverse=True)
            keys = torch.from_numpy(self.table.take(distinct.cpu().numpy())).to(ids.device)[places].float()
            terms = keys.sub_(some[:, None]).square_() if self.metric == "l2" else keys.mul_(-some[:, None])
            pieces.append(terms.sum(2))
        distances, order = torch.cat(pieces).masked_fill_(ids < 0, torch.inf).sort(dim=1, stable=True)
        return distances, ids.gather(1, order)
