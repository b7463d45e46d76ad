"""knn-lm inspect and knn-lm verify."""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from datastore import records
from datastore.checksums import checksum
from datastore.config import InspectOptions, VerifyOptions
from datastore.manifest import MANIFEST, Manifest, Receipt, Shard, corpus_of, read_settings
from datastore.plan import Plan, load_plans
from datastore.progress import human_bytes, progress
from datastore.storage import Folder


@dataclass(frozen=True, kw_only=True)
class Inspection:
    store: str
    finished: bool
    """Whether it can be used. An append may still be unfinished: see `corpora`."""
    rows: int
    """Those that can be used or, until it is finished, those done so far."""
    dimension: int
    bytes: int
    shards: int
    model: str
    layer: str
    dtype: str
    context: int
    stride: int
    corpora: list[dict[str, Any]]
    indexes: list[str]
    seconds: dict[str, float]
    """By stage, added up over ranks. Writing and publishing overlap computing."""

    def __str__(self) -> str:
        state = "" if self.finished else " (unfinished: rerun its command to resume)"
        size = f"{human_bytes(self.bytes)} in {self.shards} shards"
        lines = {
            "Store": f"{self.store}{state}",
            "Rows": f"{self.rows:,} of width {self.dimension}, {size}",
            "Model": f"{self.model}, in {self.dtype}",
            "Keys": f"{self.layer}, context {self.context}, stride {self.stride}",
        }
        for corpus in self.corpora:
            files = corpus["files"][0] + (
                f" and {len(corpus['files']) - 1:,} more" * (len(corpus["files"]) > 1)
            )
            lines[f"Corpus {corpus['number']}"] = (
                f"{files}: {corpus['documents']:,} documents, {corpus['skipped']:,} skipped, "
                f"{corpus['rows']:,} rows, {corpus['shards_done']} of {corpus['shards']} shards done"
            )
        lines["Indexes"] = ", ".join(self.indexes) or "none"
        lines["Seconds"] = ", ".join(
            f"{name.replace('_', ' ')} {spent:.1f}" for name, spent in self.seconds.items()
        )
        return "\n".join(f"{label:10}{text}" for label, text in lines.items())


def inspect_store(options: InspectOptions) -> Inspection:
    """Describe a store, finished or not."""
    folder = Folder(options.store)
    settings, manifest = read_settings(folder), records.load(folder, MANIFEST, Manifest)
    plans, receipts = load_plans(folder), _receipts(folder)
    shards = manifest.shards if manifest else [receipt.shard for receipt in receipts]
    seconds = Counter({"tokenise": sum(part.seconds for plan in plans for part in plan.parts)})
    for receipt in receipts:
        seconds.update(receipt.seconds)
    done = Counter(corpus_of(receipt.shard.name) for receipt in receipts)
    return Inspection(
        store=str(folder),
        finished=manifest is not None,
        rows=sum(shard.rows for shard in shards),
        dimension=settings.dimension,
        bytes=sum(shard.bytes for shard in shards),
        shards=len(shards),
        model=settings.model,
        layer=settings.layer,
        dtype=settings.dtype,
        context=settings.windowing.context,
        stride=settings.windowing.stride,
        corpora=[_describe_corpus(plan, done[plan.number]) for plan in plans],
        indexes=[name for name in folder.sizes("indexes") if folder.exists(f"indexes/{name}/index.json")],
        seconds=dict(seconds),
    )


def _receipts(folder: Folder) -> list[Receipt]:
    with ThreadPoolExecutor(1 if folder.is_local else 16) as pool:
        loaded = pool.map(
            lambda name: records.load(folder, f"receipts/{name}", Receipt), folder.sizes("receipts")
        )
        return [receipt for receipt in loaded if receipt]


def _describe_corpus(plan: Plan, shards_done: int) -> dict[str, Any]:
    return {
        "number": plan.number,
        "files": plan.origin.files,
        "options": plan.origin.options,
        "documents": sum(part.documents for part in plan.parts),
        "skipped": sum(part.skipped for part in plan.parts),
        "rows": plan.rows,
        "shards": len(plan.cuts),
        "shards_done": shards_done,
    }


@dataclass(frozen=True)
class Verification:
    ok: bool
    rows: int
    files: int
    problems: list[str]
    """Each with its remedy."""

    @property
    def exit_status(self) -> int:
        return int(not self.ok)

    def __str__(self) -> str:
        return (
            "\n".join(self.problems) or f"All {self.files:,} files match their checksums: {self.rows:,} rows."
        )


def verify_store(options: VerifyOptions) -> Verification:
    """Check every shard and token file against its checksum."""
    folder = Folder(options.store)
    read_settings(folder)
    manifest, plans = (
        records.load(folder, MANIFEST, Manifest),
        {plan.number: plan for plan in load_plans(folder)},
    )
    shards = manifest.shards if manifest else [receipt.shard for receipt in _receipts(folder)]
    files = [(shard.name, shard.checksum, shard.bytes, _redo(shard, plans)) for shard in shards]
    for part in (part for plan in plans.values() for part in plan.parts):
        remedy = "Restore it from a copy: the keys are unharmed, but resuming, tuning and passages need it."
        files += [(name, expected, 0, remedy) for name, expected in part.checksums.items()]
    problems = [] if manifest else [f"{folder} is unfinished. Rerun the command that built it."]
    with (
        progress("Verifying", sum(shard.bytes for shard in shards), "B") as bar,
        ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool,
    ):
        faults = pool.map(lambda file: _fault(folder, *file[:3]), files)
        for (name, _, size, remedy), fault in zip(files, faults, strict=True):
            problems += [f"{folder}/{name} {fault}. {remedy}"] if fault else []
            bar.update(size)
    return Verification(not problems, sum(shard.rows for shard in shards), len(files), problems)


def _fault(folder: Folder, name: str, expected: str, size: int) -> str | None:
    try:
        with folder.local_copy(name) as file:
            if (found := file.stat().st_size) < size:
                return f"is cut short, at {found:,} of {size:,} bytes"
            return None if checksum(file) == expected else "does not match its checksum"
    except FileNotFoundError:
        return "is missing"


def _redo(shard: Shard, plans: dict[int, Plan]) -> str:
    plan = plans.get(corpus_of(shard.name))
    if plan is None:
        return "It came from Saver or import, so restore it from a copy, or make the store again."
    return (
        f"Delete it if it is there, and rerun the build-datastore command for {plan.origin.files[0]}, "
        "which redoes only this shard."
    )
