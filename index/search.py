"""Find the rows nearest to queries: by index, by index and then true keys, or exactly."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import faiss
import numpy as np
import torch
from torch import Tensor

from datastore.config import Location
from datastore.errors import UserError
from datastore.reader import Table, open_table
from index.config import Metric, SearchOptions
from index.engines.exact import ExactSearch
from index.record import IndexRecord, is_whole, load_index, load_record

RESCORE_BYTES = 32 << 20

# From (n, d) float32 queries and k to (n, k) distances and ids, on any device.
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
        self.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self._folder = self.table.indexes / options.index
        record = load_record(self._folder)
        self.metric: Metric = options.metric or (record.metric if record else "l2")
        self._description: dict[str, Any] = {"mode": "exact", "factory": None, "nprobe": None, "recall": None}
        if options.exact:
            current = record and record.fits(self.table) and record.rows == self.table.rows
            matching = record and current and record.metric == self.metric
            self.identity = record.checksum if record and matching else self._store_identity()
            self._engine: Engine = self._exact_engine()
        else:
            name = self.table.folder if isinstance(store, Table) else os.fspath(store)
            record = self._usable(record, str(name))
            self.identity = record.checksum
            self._engine = self._index_engine(record)
        self._values = torch.from_numpy(self.table.values)

    def describe(self) -> dict[str, Any]:
        """How it searches: `mode` (index, rescored or exact), `metric`, `factory`, `nprobe` and `recall`."""
        return self._description | {"metric": self.metric}

    def search(self, queries: Tensor | np.ndarray, k: int | None = None) -> Neighbours:
        """The min(k, rows) neighbours of (n, d) queries, on the queries' device."""
        queries = self._checked(queries)
        k = min(self.options.k if k is None else k, self.table.rows)
        if k < 1:
            raise UserError(f"k is {k}. Give a number above zero.")
        if not len(queries):
            nothing = queries.new_empty((0, k))
            return Neighbours(nothing, nothing.long(), nothing.long())
        distances, ids = self._engine(queries, k)
        if self._description["mode"] == "rescored":
            distances, ids = self._rescore(queries, ids.to(queries.device))
        values = self._values[ids.cpu()].to(queries.device).long()
        distances, ids = distances.to(queries.device), ids.to(queries.device)
        missing = ids < 0
        return Neighbours(distances.masked_fill_(missing, torch.inf), ids, values.masked_fill_(missing, 0))

    def _checked(self, queries: Tensor | np.ndarray) -> Tensor:
        if not isinstance(queries, Tensor):
            queries = torch.from_numpy(np.array(queries, np.float32, order="C"))
        if queries.ndim != 2 or queries.shape[1] != self.table.dimension:
            raise UserError(
                f"The queries have shape {tuple(queries.shape)}, and this store's keys are "
                f"{self.table.dimension} wide. Give an array of shape (n, {self.table.dimension})."
            )
        queries = queries.detach().float().contiguous()
        if not queries.sum().isfinite():
            raise UserError("Some queries are not finite. Run the model in bfloat16 or float32.")
        return queries

    def _store_identity(self) -> str:
        return f"{self.table.manifest.identity()}-{self.metric}"

    def _usable(self, record: IndexRecord | None, store: str) -> IndexRecord:
        name = self.options.index
        flags = "" if name == "default" else f" --name {name}"
        if record is None:
            problem = f"{store} has no index named '{name}'"
        elif record.metric != self.metric:
            raise UserError(
                f"The index '{name}' was built for {record.metric}, not {self.metric}. "
                f"Leave --metric out, pass --exact, or build another with --metric {self.metric}."
            )
        elif not record.fits(self.table):
            problem = f"The index '{name}' was built from other rows than {store} now holds"
        elif record.rows < self.table.rows:
            problem = f"The index '{name}' lacks {self.table.rows - record.rows:,} rows appended to {store}"
        elif not is_whole(self._folder, record):
            problem = f"{self._folder}/{record.file} is missing or has the wrong size"
        else:
            return record
        flags += " --metric ip" if self.metric == "ip" else ""
        raise UserError(f"{problem}. Run `build-index {store}{flags}`, or pass --exact.")

    def _exact_engine(self) -> Engine:
        exact = ExactSearch(self.table, self.metric, self.device)
        return lambda queries, k: exact.search(queries.to(self.device), k)

    def _index_engine(self, record: IndexRecord) -> Engine:
        index = load_index(self._folder, record.file)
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

        def search(queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
            distances, ids = map(torch.from_numpy, index.search(queries.cpu().numpy(), k))
            return distances.neg_() if self.metric == "ip" else distances.clamp_(min=0), ids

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
