"""knn-lm targets: each stored row's sparse kNN distribution, for training a memory decoder."""

import json
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from datastore.errors import UserError
from datastore.launch import run_on_ranks
from datastore.progress import progress
from datastore.ranks import Ranks
from datastore.reader import Rows, Store
from datastore.storage import Folder, split_file
from index.engines.shortlist import ascending
from index.lm.config import TargetsOptions
from index.lm.mix import shares
from index.lm.tuning import tuned_temperature
from index.search import Neighbours, Searcher

SCHEMA = pa.schema(
    [
        ("id_cnt", pa.int32()),
        ("token_id", pa.list_(pa.int32())),
        ("prob", pa.list_(pa.float16())),
        ("label", pa.int32()),
    ]
)
# Rows in a part, the unit that ranks share and a rerun keeps: at least the first, in at most the second.
PART_ROWS, MOST_PARTS = 8192, 4096
BATCH_NEIGHBOURS = {"cpu": 1 << 20, "cuda": 1 << 24}
MOST_BATCH_ROWS = 1 << 15  # a row number must fit in 16 bits of a sort key
RECIPE = "recipe.json"


@dataclass(frozen=True)
class Targets:
    path: str
    rows: int
    new_rows: int
    temperature: float
    rows_per_second: float

    def __str__(self) -> str:
        work = f"{self.new_rows:,} searched at {self.rows_per_second:,.0f} rows/s"
        return f"{self.path}: {self.rows:,} rows at T {self.temperature:.4g}, {work}"


def write_targets(options: TargetsOptions) -> Targets:
    """Write the targets, or the rest of them. Under a launcher, every rank calls this."""
    return run_on_ranks(_write, options)


def _write(options: TargetsOptions, ranks: Ranks) -> Targets:
    store = Store(options.store)
    searcher = Searcher(store, options, ranks.device)
    temperature = options.temperature or ranks.from_main(lambda: tuned_temperature(searcher))
    made_by = {"index": searcher.identity, "k": options.k, "temperature": temperature} | searcher.describe()
    schema = SCHEMA.with_metadata({"knn-datastore": json.dumps(made_by)})
    folder, name = split_file(options.out)
    parts, size = folder / f"{name}.parts", max(PART_ROWS, -(-store.rows // MOST_PARTS))
    spans = {
        f"{start:013d}.arrow": range(store.rows)[start : start + size] for start in range(0, store.rows, size)
    }
    began = time.perf_counter()
    missing = ranks.from_main(lambda: _missing(folder, name, parts, list(spans), schema))
    own = ranks.share(missing)
    rows = sum(len(spans[part]) for part in own)
    with searcher.shared_by(ranks), progress("Targets", rows, show=ranks.is_main) as bar:
        for part in own:
            batches = _search(store.batches(spans[part].start, spans[part].stop), searcher, temperature)
            _publish(parts, part, schema, batches)
            bar.update(len(spans[part]))
    ranks.gather(None)
    if ranks.is_main:
        if not folder.exists(name):
            _publish(folder, name, schema, (batch for part in spans for batch in _read(parts, part)))
        parts.remove()
    new_rows = sum(len(spans[part]) for part in missing)
    return Targets(
        str(options.out), store.rows, new_rows, temperature, new_rows / (time.perf_counter() - began)
    )


def _missing(folder: Folder, name: str, parts: Folder, names: list[str], schema: pa.Schema) -> list[str]:
    recipe = schema.metadata[b"knn-datastore"]
    if folder.exists(name):
        if recipe not in folder.read(name, 0, 4096):  # a stream opens with its schema
            raise UserError(
                f"--out {folder}/{name} exists, and is not these targets. Delete it, or give a new name."
            )
        return []
    done = parts.sizes()
    if done and (RECIPE not in done or parts.read(RECIPE) != recipe):
        raise UserError(f"{parts} is from another store, index or options. Rerun that command, or delete it.")
    parts.sweep()
    parts.write(RECIPE, recipe)
    return [part for part in names if part not in done]


def _search(batches: Iterable[Rows], searcher: Searcher, temperature: float) -> Iterator[pa.RecordBatch]:
    step = min(BATCH_NEIGHBOURS[searcher.device.type] // searcher.options.k + 1, MOST_BATCH_ROWS)
    for rows in batches:
        for start in range(0, len(rows.values), step):
            keys = torch.tensor(rows.keys[start : start + step], device=searcher.device)
            found = _without_self(searcher.search(keys, searcher.options.k + 1), rows.start + start)
            weights = shares(found, temperature) if found.ids.numel() else found.distances
            yield sparse_targets(weights, found.values, rows.values[start : start + step])


def _without_self(found: Neighbours, first_row: int) -> Neighbours:
    """Drop each row from its own neighbours, by id. Where it was not found, the farthest goes instead."""
    count, width = found.ids.shape
    own = found.ids == torch.arange(first_row, first_row + count, device=found.ids.device)[:, None]
    own[:, -1] |= ~own.any(1)
    ranks = torch.arange(width - 1, device=own.device)
    kept = ranks + (ranks >= own.byte().argmax(1, keepdim=True))
    return Neighbours(*(part.gather(1, kept) for part in found))


def sparse_targets(shares: Tensor, values: Tensor, labels: np.ndarray) -> pa.RecordBatch:
    """Add up each row's (n, k) float32 shares by their (n, k) int64 values, likeliest first.

    Both sorts are of integers that carry their payload in the low bits. Probabilities that round to 0 in
    float16 are left out.
    """
    by_value = ascending(values << 32 | shares.view(torch.int32))
    tokens, closes = by_value >> 32, torch.ones_like(values, dtype=torch.bool)
    closes[:, :-1] = tokens[:, 1:] != tokens[:, :-1]
    lasts = closes.flatten().nonzero()[:, 0]
    running = by_value.int().view(torch.float32).flatten().cumsum(0, dtype=torch.float64).take(lasts)
    bits = running.diff(prepend=running.new_zeros(1)).half().view(torch.int16).long()
    rows = lasts // max(tokens.shape[1], 1)
    ordered = ascending((rows << 47 | (0x7FFF - bits) << 32 | tokens.take(lasts))[bits > 0])
    offsets = torch.searchsorted(ordered, torch.arange(len(labels) + 1, device=ordered.device) << 47)
    edges = offsets.int().cpu().numpy()
    probabilities = (0x7FFF - (ordered >> 32 & 0x7FFF)).short().view(torch.float16)
    lists = [pa.ListArray.from_arrays(edges, flat.cpu().numpy()) for flat in (ordered.int(), probabilities)]
    return pa.record_batch([np.diff(edges), *lists, labels], schema=SCHEMA)


def _publish(folder: Folder, name: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
    with folder.staged(name) as file:
        with pa.ipc.new_stream(str(file), schema) as stream:
            for batch in batches:
                stream.write_batch(batch)
        folder.publish(file, name)


def _read(folder: Folder, name: str) -> Iterator[pa.RecordBatch]:
    with folder.local_copy(name) as file, pa.OSFile(str(file)) as stream:
        yield from pa.ipc.open_stream(stream)
