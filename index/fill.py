"""Train an index and fill it, saving the work as it goes so that a rerun resumes."""

import time
from collections.abc import Iterator
from typing import Any

import faiss
import numpy as np
import safetensors.numpy
import torch
import xxhash

from datastore.progress import progress, say
from datastore.ranks import Ranks
from datastore.reader import Table
from datastore.storage import Folder
from datastore.threads import ahead
from index import fastscan, keys
from index.codec import Codec, train_codec
from index.config import IndexOptions
from index.recipe import Compressed, Custom, Recipe, takes_rows_once
from index.record import load_index, written

PART_ROWS = 1 << 17
# A GPU encodes a part in less time than reading it and saving its codes take.
PARTS_AT_ONCE = {"cpu": 1, "cuda": 4}
CHECKPOINT_SECONDS = 300.0
CHECKPOINT = "checkpoint.faiss"


class Filler:
    """One attempt at an index. `base` is the FAISS file of an index to extend, in `folder`."""

    def __init__(
        self, table: Table, recipe: Recipe, options: IndexOptions, folder: Folder, base: str | None
    ) -> None:
        self.table, self.recipe, self.options, self.folder, self.base = table, recipe, options, folder, base
        job = repr((table.manifest.identity(), recipe, options.metric, options.seed, base))
        self.work = folder / f"work/{xxhash.xxh3_64_hexdigest(job.encode())}"

    def run(self, ranks: Ranks) -> Any:
        """The filled index on the main rank, and None on the others. Every rank must call it."""
        index = self._start(ranks.device) if ranks.is_main else None
        if isinstance(self.recipe, Compressed):
            self._fill_by_parts(index, ranks)
        elif ranks.is_main:
            self._fill_in_order(index, self.recipe)
        return index

    def _start(self, device: torch.device) -> Any:
        """A trained index, with the rows that it already holds."""
        self.work.sweep()
        if self.work.exists(CHECKPOINT):
            say("Resuming an unfinished index.")
            return load_index(self.work, CHECKPOINT)
        if self.base:
            return load_index(self.folder, self.base)
        self.work.remove()  # codes from another training would not fit this one
        index = self._train(device)
        self._save(index)
        return index

    def _save(self, index: Any) -> None:
        with written(self.work, index) as file:
            self.work.publish(file, CHECKPOINT)

    def _train(self, device: torch.device) -> Any:
        recipe, table, metric, seed = self.recipe, self.table, self.options.metric, self.options.seed
        rows = keys.sample_rows(0, table.rows, recipe.sample_rows(table.dimension), seed)
        if isinstance(recipe, Compressed):
            codec = train_codec(keys.take(table, rows).to(device), recipe, metric, seed)
            return fastscan.empty_index(codec, metric)
        index = recipe.new_index(table.dimension, metric)
        if not index.is_trained:
            say(f"FAISS is training on {len(rows):,} keys.")
            with recipe.blamed():
                index.train(keys.take(table, rows).float().numpy())
        return index

    def _fill_in_order(self, index: Any, recipe: Custom) -> None:
        chunks = keys.chunks(self.table, index.ntotal, self.table.rows, torch.device("cpu"))
        if takes_rows_once(recipe.factory):
            chunks = iter([torch.cat(list(chunks))])
        saved = time.monotonic()
        with progress("Indexing", self.table.rows, done=index.ntotal) as bar:
            for chunk in chunks:
                with recipe.blamed():
                    if "IDMap" in recipe.factory:
                        index.add_with_ids(chunk.float().numpy(), index.ntotal + np.arange(len(chunk)))
                    else:
                        index.add(chunk.float().numpy())
                bar.update(len(chunk))
                if index.ntotal < self.table.rows and time.monotonic() - saved >= CHECKPOINT_SECONDS:
                    self._save(index)
                    saved = time.monotonic()

    def _fill_by_parts(self, index: Any, ranks: Ranks) -> None:
        codec, parts, done = ranks.from_main(
            lambda: (fastscan.codec_of(index), self._parts(index), self.work.sizes())
        )
        mine = ranks.share([name for name in parts if name not in done])
        codec = codec.to(ranks.device)
        with progress("Encoding", sum(len(parts[name]) for name in mine), show=ranks.is_main) as bar:

            def encode(name: str) -> None:
                self.work.write(name, self._encode(codec, parts[name], bar))

            list(ahead(encode, mine, PARTS_AT_ONCE[ranks.device.type]))
        ranks.gather(None)  # waits for every rank
        if ranks.is_main:
            counts = sum(np.bincount(lists, minlength=len(codec.centroids)) for lists, _ in self._read(parts))
            fastscan.add_codes(index, np.asarray(counts), self._read(parts), ranks.device)

    def _parts(self, index: Any) -> dict[str, range]:
        """The rows that the index lacks, by the name of the file that their codes go in."""
        size = max(PART_ROWS, 64 * faiss.extract_index_ivf(index).nlist)
        rows = range(index.ntotal, self.table.rows)
        return {
            f"{part.start}-{part.stop}.codes": part
            for part in (rows[at : at + size] for at in range(0, len(rows), size))
        }

    def _encode(self, codec: Codec, rows: range, bar: Any) -> bytes:
        encoded = []
        for chunk in keys.chunks(self.table, rows.start, rows.stop, codec.mean.device):
            encoded.append(codec.encode(chunk))
            bar.update(len(chunk))
        lists, codes = (torch.cat(column).cpu().contiguous().numpy() for column in zip(*encoded, strict=True))
        return safetensors.numpy.save({"lists": lists, "codes": codes})

    def _read(self, parts: dict[str, range]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for part in ahead(lambda name: safetensors.numpy.load(self.work.read(name)), parts, 3):
            yield part["lists"], part["codes"]
