"""Import, export and verify beside reading and hashing the same bytes, and beside a durable copy."""

import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tyro

from datastore import VerifyOptions, records, verify_store
from datastore.checksums import checksum
from datastore.manifest import MANIFEST, SETTINGS, Fingerprint, Settings
from datastore.peers.config import ExportOptions
from datastore.peers.exporting import export_store
from datastore.peers.files import open_peer_store
from datastore.peers.importing import copy_rows
from datastore.storage import Folder
from datastore.windows import Windowing

WIDTH, VOCABULARY = 768, 50257


@dataclass(frozen=True, kw_only=True)
class Options:
    megabytes: int = 1000
    scratch: Path | None = None
    """A folder on the disk to measure. It needs room for three copies."""


def run(options: Options) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        root = Path(scratch)
        keys = write_raw_store(root / "knn-transformers", options.megabytes)
        megabytes = keys.stat().st_size / 1e6

        def rate(job: Callable[..., object], *args: Any) -> int:
            started = time.perf_counter()
            job(*args)
            return round(megabytes / (time.perf_counter() - started))

        baselines = {"xxh3": rate(checksum, keys), "sha256": rate(sha256, keys)}
        for _ in range(2):  # the first copy pays for growing the page cache
            baselines["durable_copy"] = rate(durable_copy, keys, root / "copy")
            (root / "copy").unlink()
        rates = {}
        for given, wanted in (("knn-transformers", "memory-decoder"), ("memory-decoder", "knn-transformers")):
            rates[f"import {given}"] = rate(import_rows, root / given, root / "store")
            shutil.rmtree(root / given)
            export = ExportOptions(store=root / "store", format=wanted, out=root / wanted)  # type: ignore[arg-type]
            rates[f"export {wanted}"] = rate(export_store, export)
            rates["verify"] = rate(verify_store, VerifyOptions(store=root / "store"))
            shutil.rmtree(root / "store")
    ratios = {job: {name: round(rates[job] / baselines[name], 2) for name in baselines} for job in rates}
    return {"megabytes_per_second": baselines | rates, "ratios": ratios}


def write_raw_store(folder: Path, megabytes: int) -> Path:
    rng, repeats = np.random.default_rng(0), max(megabytes * 10**6 // (2 * WIDTH * 4096), 1)
    stem = folder / f"dstore_gpt2_{4096 * repeats}_{WIDTH}"
    folder.mkdir()
    rng.integers(0, VOCABULARY, 4096 * repeats, np.int32).tofile(f"{stem}_vals.npy")
    with Path(f"{stem}_keys.npy").open("wb") as file:
        file.writelines([rng.normal(size=(4096, WIDTH)).astype(np.float16).tobytes()] * repeats)
        os.fsync(file.fileno())
    return Path(file.name)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def durable_copy(source: Path, target: Path) -> None:
    with source.open("rb") as reader, target.open("wb") as writer:
        shutil.copyfileobj(reader, writer, 1 << 22)
        writer.flush()
        os.fsync(writer.fileno())


def import_rows(path: Path, out: Path) -> None:
    """An import without its fixed cost, the loading of the model."""
    folder = Folder(out)
    settings = Settings(
        model="none",
        fingerprint=Fingerprint("", {}),
        layer="final",
        dimension=WIDTH,
        dtype="float32",
        windowing=Windowing(1024, 512),
    )
    records.save(folder, SETTINGS, settings)
    folder.write("model/config.json", b'{"model_type": "gpt2"}')
    records.save(folder, MANIFEST, copy_rows(open_peer_store(path), folder, VOCABULARY, None))


if __name__ == "__main__":
    print(json.dumps(run(tyro.cli(Options))))
