"""A job on disk, and the process that does it: the same calls as build-datastore and build-index."""

import os
import pickle
import sys
import threading
from contextlib import redirect_stdout
from dataclasses import dataclass, fields
from typing import Any, Literal

import datastore
import index
from datastore.config import BuildOptions, LoadOptions
from datastore.errors import UserError
from index.config import SearchOptions
from index.service.config import ServeOptions


@dataclass(frozen=True, kw_only=True)
class Job:
    id: str
    created: float
    store: str
    append: bool
    model: str
    files: list[str]
    options: dict[str, str]
    """How the files are read."""
    status: Literal["queued", "running", "done", "failed", "cancelled"] = "queued"
    stage: Literal["tokenising", "keys", "indexing"] | None = None
    rows: int | None = None
    """The rows that the files give, once they are tokenised."""
    rows_done: int = 0
    error: str | None = None

    @property
    def is_open(self) -> bool:
        return self.status in ("queued", "running")


def shared_options(options: object, kind: type) -> dict[str, Any]:
    return {field.name: getattr(options, field.name) for field in fields(kind)}


def _do(build: BuildOptions, server: ServeOptions) -> None:
    from datastore.reader import Store
    from index.record import load_record

    datastore.build_datastore(build)
    loading: dict[str, Any] = shared_options(server, LoadOptions) | {"store": build.out, "model": build.model}
    search = shared_options(server, SearchOptions)
    # build-index tunes for the default way of searching. A server that searches otherwise needs its own.
    usual = SearchOptions(**search) == SearchOptions(index=server.index)
    record = load_record(Store(build.out).indexes / server.index)
    if record or not server.exact:
        # An index is rebuilt as its owner chose it.
        flags = dict(flag.removeprefix("--").split("=", 1) for flag in record.flags) if record else {}
        kept: dict[str, Any] = (
            {"metric": server.metric or "l2"} | flags | {"seed": record.seed if record else 0}
        )
        index.build_index(index.BuildIndexOptions(name=server.index, tune=usual, **kept, **loading))
    if not usual:
        index.tune(index.TuneOptions(**search, **loading))


def _main() -> None:
    """Options come on stdin, which stays open while the server lives. Stdout is the user's error, if any."""
    build, server = pickle.load(sys.stdin.buffer)

    def end_with_server() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    threading.Thread(target=end_with_server, daemon=True).start()
    try:
        with redirect_stdout(sys.stderr):
            _do(build, server)
    except (UserError, OSError) as error:
        print(str(error)[:2000], flush=True)
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    _main()
