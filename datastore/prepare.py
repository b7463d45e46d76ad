"""What the main rank does to a store before and after the shards: decide what is left, then close it."""

from dataclasses import dataclass
from pathlib import PurePosixPath

import xxhash

from datastore import records
from datastore.config import BuildOptions
from datastore.corpus.sources import Source
from datastore.errors import UserError
from datastore.manifest import MANIFEST, SETTINGS, Manifest, Receipt, Settings, corpus_of, receipt_name
from datastore.model import LoadedModel, save_model_files
from datastore.plan import Origin, Plan, PlannedShard, corpus_folder, load_plans, plan_name
from datastore.settings import changed_options, check_same_settings
from datastore.storage import Folder
from datastore.tokenise import describe_origin, tokenise
from datastore.tokens import TokenFiles, default_shard_rows


@dataclass(frozen=True)
class Work:
    plan: Plan
    missing: list[PlannedShard]


def binding_settings(folder: Folder) -> Settings | None:
    """The settings that a build must keep to. Until a plan is fixed, no row depends on them."""
    if folder.exists(MANIFEST):
        return records.load(folder, SETTINGS, Settings)
    plan = records.load(folder, plan_name(0), Plan)
    return plan.settings if plan else None


def prepare(
    folder: Folder,
    sources: list[Source],
    loaded: LoadedModel,
    settings: Settings,
    options: BuildOptions,
    ranks: int,
) -> Work:
    """Find this corpus's plan, or tokenise it and make one, and list the shards that it still lacks."""
    if stored := binding_settings(folder):
        check_same_settings(stored, settings)
    else:
        records.save(folder, SETTINGS, settings)
    origin, plans = describe_origin(sources, options), load_plans(folder)
    plan = next((plan for plan in plans if plan.origin.is_same(origin)), None)
    number = plan.number if plan else _next_corpus(folder, plans, origin, options.append)
    for subfolder in ("", "shards", "receipts", "model", corpus_folder(number)):
        folder.sweep(subfolder)
    if plan is None:
        parts = tokenise(folder, number, sources, origin, loaded, settings, options)
        rows, context = sum(part.rows for part in parts), settings.windowing.context
        shard_rows = options.shard_rows or default_shard_rows(rows, settings.dimension, ranks, context)
        plan = Plan(
            number, settings, origin, parts, TokenFiles(folder, parts, settings.windowing).cut(shard_rows)
        )
        if not records.save(folder, plan_name(number), plan, replace=False):
            return prepare(folder, sources, loaded, settings, options, ranks)  # a rival's plan came first
    return Work(plan, _missing_shards(folder, plan))


def _next_corpus(folder: Folder, plans: list[Plan], origin: Origin, append: bool) -> int:
    manifest = records.load(folder, MANIFEST, Manifest)
    finished = manifest.corpora if manifest else set()
    if plans and plans[-1].number not in finished:
        unfinished = plans[-1]
        leftovers = f"{corpus_folder(unfinished.number)} and shards/{unfinished.number:05d}-*"
        raise UserError(
            f"The store {folder} has an unfinished build of another corpus: "
            f"{_difference(unfinished.origin, origin)}. Rerun that build, "
            + (f"or drop it by deleting {leftovers} in the store." if finished else "or give a new --out.")
        )
    if finished and (repeated := _repeated_files(plans, origin)):
        raise UserError(
            f"The store {folder} holds another corpus ({_difference(plans[-1].origin, origin)}), and with it "
            f"rows from {', '.join(repeated[:3])}. "
            "Pass --append with only the new files, or give a new --out."
        )
    if finished and not append:
        difference = _difference(plans[0].origin, origin) if plans else "it was imported, or made by Saver"
        raise UserError(
            f"The store {folder} holds another corpus: {difference}. "
            "Pass --append to add this one to it, or give a new --out."
        )
    return max(finished, default=-1) + 1


def _repeated_files(plans: list[Plan], origin: Origin) -> list[str]:
    """The files whose rows would stand in the store twice. Another field of the same file is other text."""

    def fields(origin: Origin) -> dict[str, object]:
        return {name: value for name, value in origin.options.items() if name.endswith("_field")}

    stored = {
        digest for plan in plans if fields(plan.origin) == fields(origin) for digest in plan.origin.digests
    }
    stored.discard(xxhash.xxh3_128_hexdigest(b""))  # an empty file has no rows
    return [name for name, digest in zip(origin.files, origin.digests, strict=True) if digest in stored]


def _difference(before: Origin, now: Origin) -> str:
    if before.digests == now.digests:
        return changed_options(before.options, now.options)
    kept = set(before.digests) & set(now.digests)
    gone, new = ([n for n, d in zip(o.files, o.digests, strict=True) if d not in kept] for o in (before, now))
    notes = [f"{name} {'has changed' if name in gone else 'is new'}" for name in new[:3]]
    notes += [f"{name} is left out" for name in gone[:3] if name not in new]
    return ", ".join(notes) or "its files are in another order, or repeated"


def _missing_shards(folder: Folder, plan: Plan) -> list[PlannedShard]:
    shards = {f"shards/{name}" for name in folder.sizes("shards")}
    receipts = {f"receipts/{name}" for name in folder.sizes("receipts")}
    missing = [s for s in plan.shards() if s.name not in shards or receipt_name(s.name) not in receipts]
    for shard in missing:
        if receipt_name(shard.name) in receipts:  # it describes a file that was deleted
            folder.remove(receipt_name(shard.name))
    return missing


def finish(folder: Folder, plan: Plan, loaded: LoadedModel) -> Manifest:
    """Put the plan's shards in the manifest, which makes them part of the store."""
    own = []
    for planned in plan.shards():
        receipt = records.load(folder, receipt_name(planned.name), Receipt)
        if receipt is None:
            raise UserError(
                f"{planned.name} did not reach {folder}. If the ranks share no storage, rerun with --gather."
            )
        if receipt.shard.rows != planned.rows:
            raise UserError(
                f"{folder}/{planned.name} is not from this build. Delete it, and rerun the command."
            )
        own.append(receipt.shard)
    old = records.load(folder, MANIFEST, Manifest)
    if old is None:
        records.save(folder, SETTINGS, plan.settings)
        save_model_files(folder, loaded.model, loaded.tokenizer)
    others = [shard for shard in old.shards if corpus_of(shard.name) != plan.number] if old else []
    shards = sorted(others + own, key=lambda shard: shard.name)
    manifest = Manifest(sum(shard.rows for shard in shards), shards)
    if manifest != old:
        _drop_unused_parts(folder, plan)
        records.save(folder, MANIFEST, manifest)
    return manifest


def _drop_unused_parts(folder: Folder, plan: Plan) -> None:
    """Delete tokens of files that were corrected after a failed attempt."""
    used = {"plan", *(PurePosixPath(part.name).name for part in plan.parts)}
    for name in folder.sizes(corpus_folder(plan.number)):
        if name.partition(".")[0] not in used:
            folder.remove(f"{corpus_folder(plan.number)}/{name}")
