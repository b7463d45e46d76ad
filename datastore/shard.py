"""Write rows as Arrow IPC streams, in the background, and publish each with its checksum."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import TracebackType
from typing import Any

import numpy as np
import pyarrow as pa

from datastore import records
from datastore.checksums import checksum
from datastore.manifest import Receipt, Shard, receipt_name
from datastore.storage import Folder

SHARD_BYTES = 256 << 20
BATCH_BYTES = 16 << 20
QUEUED_BATCHES = 4
# One being written and one being published: this bounds the staging area, and what a crash can cost.
OPEN_SHARDS = 2

# Returns (rows, d) float16 keys and (rows,) int32 values. It runs in the writing thread, so that
# waiting for a copy from the GPU does not hold up the next batch.
PendingRows = Callable[[], tuple[np.ndarray, np.ndarray]]


def row_bytes(dimension: int) -> int:
    return 2 * dimension + 4


def schema(dimension: int) -> pa.Schema:
    return pa.schema([("keys", pa.list_(pa.float16(), dimension)), ("vals", pa.int32())])


def record_batch(keys: np.ndarray, values: np.ndarray) -> pa.RecordBatch:
    """Wrap (rows, d) float16 keys and (rows,) int32 values without a copy."""
    lists = pa.FixedSizeListArray.from_arrays(pa.array(keys.reshape(-1)), keys.shape[1])
    return pa.record_batch([lists, pa.array(values)], schema=schema(keys.shape[1]))


def locate_batches(file: Path) -> Iterator[tuple[int, int, int]]:
    """The rows, and byte offsets of the keys and values, of each batch of an uncompressed stream."""
    with pa.memory_map(str(file)) as mapped:
        whole = mapped.read_buffer()
        for batch in pa.ipc.open_stream(whole):
            if batch.num_rows:
                buffers = batch["keys"].buffers()[-1], batch["vals"].buffers()[-1]
                keys_at, values_at = (buffer.address - whole.address for buffer in buffers)
                yield batch.num_rows, keys_at, values_at


def describe(file: Path, name: str) -> Shard:
    batches = list(locate_batches(file))
    return Shard(name, sum(rows for rows, _, _ in batches), file.stat().st_size, checksum(file), batches)


class _Lane:
    """A thread that does jobs in order, and makes its caller wait once `depth` are queued."""

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self.pool = ThreadPoolExecutor(1)
        self.jobs: deque[Future[None]] = deque()
        self.failed = False

    def submit(self, job: Callable[..., None], *args: Any) -> None:
        self.wait(self.depth - 1)
        self.jobs.append(self.pool.submit(self._run, job, *args))

    def wait(self, leave: int = 0) -> None:
        while self.jobs and (len(self.jobs) > leave or self.jobs[0].done()):
            self.jobs.popleft().result()

    def _run(self, job: Callable[..., None], *args: Any) -> None:
        # A job that ran after a failed one could publish a shard with a batch missing.
        if not self.failed:
            self.failed = True
            job(*args)
            self.failed = False


class _OpenShard:
    def __init__(self, folder: Folder, name: str, dimension: int) -> None:
        self.name = name
        self.cleanup = ExitStack()
        self.file = self.cleanup.enter_context(folder.staged(name))
        self.sink = self.cleanup.enter_context(pa.OSFile(str(self.file), "wb"))
        self.stream = pa.ipc.new_stream(self.sink, schema(dimension))
        self.seconds = {"write": 0.0}


class ShardWriter:
    """Call `begin`, `write` for each batch, then `end`, for one shard after another.

    One thread writes, and another checksums and uploads. Both queues are bounded, and with them memory
    and the staging area. `shards` is complete once the `with` block is left.
    """

    def __init__(self, folder: Folder, dimension: int) -> None:
        self.folder = folder
        self.dimension = dimension
        self.shards: list[Shard] = []
        self._writes = _Lane(QUEUED_BATCHES)
        self._uploads = _Lane(OPEN_SHARDS)
        self._unpublished: deque[_OpenShard] = deque()

    def __enter__(self) -> ShardWriter:
        # A shard's time runs from the end of the last, since its first rows are computed before it begins.
        self._began = time.perf_counter()
        return self

    def begin(self, name: str) -> None:
        start = time.perf_counter()
        if len(self._unpublished) >= OPEN_SHARDS:
            self._writes.wait()
            self._uploads.wait(leave=OPEN_SHARDS - 1)
        self._waited = time.perf_counter() - start
        self._current = _OpenShard(self.folder, name, self.dimension)
        self._unpublished.append(self._current)

    def write(self, rows: PendingRows) -> None:
        start = time.perf_counter()
        self._writes.submit(self._append, self._current, rows)
        self._waited += time.perf_counter() - start

    def end(self) -> None:
        began, self._began = self._began, time.perf_counter()
        timings = {"compute": self._began - began - self._waited, "wait_for_disk": self._waited}
        self._writes.submit(self._uploads.submit, self._publish, self._current, timings)

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        try:
            if error is None:
                self._writes.wait()
                self._uploads.wait()
        finally:
            # After an error too, shards that were whole are published, so that a rerun keeps them.
            self._writes.pool.shutdown()
            self._uploads.pool.shutdown()
            for shard in self._unpublished:
                shard.cleanup.close()

    def _append(self, shard: _OpenShard, rows: PendingRows) -> None:
        batch = record_batch(*rows())
        start = time.perf_counter()
        shard.stream.write_batch(batch)
        shard.seconds["write"] += time.perf_counter() - start

    def _publish(self, staged: _OpenShard, timings: dict[str, float]) -> None:
        start = time.perf_counter()
        with staged.cleanup:
            staged.stream.close()
            staged.sink.close()
            shard = describe(staged.file, staged.name)
            if not self.folder.publish(staged.file, staged.name, replace=False):
                # Shards never change: a run that died before its receipt, or a rival, got there first.
                with self.folder.local_copy(staged.name) as file:
                    shard = describe(file, staged.name)
        seconds = timings | staged.seconds | {"publish": time.perf_counter() - start}
        records.save(self.folder, receipt_name(shard.name), Receipt(shard, seconds))
        self.shards.append(shard)
        self._unpublished.popleft()
