"""Options of building and searching an index. Each is declared once; tyro makes the flags."""

import re
from dataclasses import dataclass
from typing import Literal

from tyro.conf import Positional

from datastore.config import Location, RankOptions
from datastore.errors import UserError, require_positive

Metric = Literal["l2", "ip"]
MOST_NEIGHBOURS = 4096
"""Tuning keeps k neighbours for each of up to 50,000 tokens."""
NAME = r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}"
NAME_REMEDY = "Give up to 100 letters, digits, '.', '_' or '-', starting with a letter or digit."


@dataclass(frozen=True, kw_only=True)
class IndexOptions(RankOptions):
    """Index a store's keys for search. Rerun it to resume, or to add appended rows."""

    store: Positional[Location]
    """A store, local or remote, or an Arrow stream of keys and vals."""
    memory: str | None = None
    """The most memory the index may take, such as 8G or 500M. Default: three quarters of this machine's."""
    factory: str | None = None
    """A FAISS factory string. Default: chosen from the rows, their width and --memory."""
    metric: Metric = "l2"
    """Squared L2 distance, or inner product."""
    name: str = "default"
    """A store can hold several indexes, each under its own name."""
    seed: int = 0
    """Picks the training sample and the queries that measure recall."""

    def __post_init__(self) -> None:
        require_positive(self, "workers")
        _check_name("--name", self.name)
        _check_metric(self.metric)
        if self.memory is not None:
            parse_bytes(self.memory)
        if self.seed < 0:
            raise UserError(f"--seed is {self.seed}. Give zero or more.")


@dataclass(frozen=True, kw_only=True)
class SearchOptions:
    k: int = 1024
    """Neighbours per query, up to 4,096."""
    exact: bool = False
    """Compare each query with every key. Needs no index."""
    index: str = "default"
    """The name of the index to search."""
    nprobe: int | None = None
    """Lists to scan per query. Default: the effort that build-index saved."""
    rescore: bool = False
    """Replace the index's approximate distances with true ones, read from the shards."""
    metric: Metric | None = None
    """The metric of --exact. Default: the index's if there is one, else l2."""
    index_memory: str | None = None
    """Search an index larger than this from disk. Default: three quarters of this machine's memory."""

    def __post_init__(self) -> None:
        # Commands inherit this class beside others that check their own options.
        getattr(super(), "__post_init__", lambda: None)()
        require_positive(self, "k", "nprobe")
        if self.k > MOST_NEIGHBOURS:
            raise UserError(f"--k is {self.k:,}, above the limit. Give {MOST_NEIGHBOURS} or fewer.")
        _check_name("--index", self.index)
        if self.metric is not None:
            _check_metric(self.metric)
        if self.index_memory is not None:
            parse_bytes(self.index_memory)


def parse_bytes(size: str) -> int:
    """'8G' and '8GB' are 8 * 10**9 bytes, as sizes are printed, and '8GiB' is 8 * 2**30."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(I?))?B?", str(size).strip().upper())
    if not match:
        raise UserError(f"'{size}' is not an amount of memory. Give a number and a unit, such as 8G or 500M.")
    number, unit, binary = match.groups()
    return round(float(number) * (1024 if binary else 1000) ** " KMGT".index(unit or " "))


def memory_budget(size: str | None) -> int:
    import psutil

    return int(psutil.virtual_memory().total) * 3 // 4 if size is None else parse_bytes(size)


def _check_name(flag: str, name: str) -> None:
    if not re.fullmatch(NAME, name):
        raise UserError(f"{flag} '{name}' cannot name a folder. {NAME_REMEDY}")


def _check_metric(metric: str) -> None:
    if metric not in ("l2", "ip"):
        raise UserError(f"--metric is {metric}. Give l2 or ip.")
