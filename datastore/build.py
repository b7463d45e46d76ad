"""build-datastore: corpus, tokens, plan, shards, manifest."""

import shutil
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, cast

from datastore.config import BuildOptions
from datastore.corpus.sources import Source, find_sources, locations
from datastore.errors import UserError
from datastore.fill import Filler
from datastore.keys import KeyExtractor
from datastore.launch import run_on_ranks
from datastore.manifest import MANIFEST, SETTINGS, Settings, read_settings, require_empty
from datastore.model import load_model
from datastore.prepare import Work, binding_settings, finish, prepare
from datastore.progress import human_bytes, say
from datastore.ranks import Ranks
from datastore.settings import resolve_settings
from datastore.shard import row_bytes
from datastore.storage import Folder


@dataclass(frozen=True)
class BuildResult:
    store: str
    rows: int
    dimension: int
    new_rows: int
    """Rows computed by this run."""
    skipped_records: int
    seconds: float
    """Tokenising and computing, without loading the model."""
    rows_per_second: float

    def __str__(self) -> str:
        work = f"computed at {self.rows_per_second:,.0f} rows/s"
        work = f"{self.new_rows:,} {work}" if self.new_rows else "nothing to do"
        return f"{self.store}: {self.rows:,} rows of width {self.dimension}, {work}"


def build_datastore(options: BuildOptions) -> BuildResult:
    """Build a store, or resume or append to one. Under a launcher, every rank calls this."""
    with locations(options.corpus) as corpus:
        return run_on_ranks(_build, replace(options, corpus=corpus))


def _build(options: BuildOptions, ranks: Ranks) -> BuildResult:
    folder = Folder(options.out)
    sources: list[Source] = []

    def check() -> BuildOptions:
        sources.extend(find_sources(cast(Sequence[str], options.corpus), options))
        return _with_stored_options(options, _check_out(folder, options))

    options = ranks.from_main(check)
    assert options.model is not None
    loaded = load_model(options.model, options, ranks.device)
    settings = resolve_settings(loaded, options)
    began = time.perf_counter()
    with ExitStack() as lock:

        def plan() -> Work:
            lock.enter_context(folder.locked())
            work = prepare(folder, sources, loaded, settings, options, ranks.count)
            _announce(folder, work)
            return work

        work = ranks.from_main(plan)
        work.plan.settings.check_model(settings.model, settings.fingerprint)
        if work.missing:
            writes = ranks.is_main or not options.gather
            if writes and not folder.exists(SETTINGS):
                raise UserError(
                    f"Rank {ranks.index} cannot see {folder}. Use shared storage, or pass --gather."
                )
            extractor = KeyExtractor(loaded.model, settings.layer, settings.windowing, options.batch_tokens)
            Filler(folder if writes else None, work.plan, extractor, ranks).fill(work.missing, options.gather)
        ranks.gather(None)
        rows = ranks.from_main(lambda: finish(folder, work.plan, loaded).rows)
    seconds, new_rows = time.perf_counter() - began, sum(shard.rows for shard in work.missing)
    skipped = sum(part.skipped for part in work.plan.parts)
    return BuildResult(str(folder), rows, settings.dimension, new_rows, skipped, seconds, new_rows / seconds)


def _check_out(folder: Folder, options: BuildOptions) -> Settings | None:
    """Refuse an --out that is not ours to write. Returns the settings that it binds us to, if any."""
    if options.append or folder.exists(SETTINGS):
        read_settings(folder)
    else:
        require_empty(folder)
    if not folder.exists(MANIFEST):
        if options.append:
            raise UserError(f"The store {folder} is unfinished. Finish it first, by rerunning its command.")
        if folder.sizes("shards") and not folder.sizes("corpora"):
            raise UserError(
                f"{folder} is an unfinished import or Saver run. Finish that, or give a new --out."
            )
    return binding_settings(folder)


def _with_stored_options(options: BuildOptions, stored: Settings | None) -> BuildOptions:
    """Fill in what the store already knows."""
    if stored is None:
        return options
    known: dict[str, Any] = {"dtype": stored.dtype}
    if options.append:
        windowing = stored.windowing
        known |= {
            "model": stored.model,
            "layer": stored.layer,
            "context": windowing.context,
            "stride": windowing.stride,
        }
    return replace(
        options, **{name: known[name] for name in known if getattr(options, name) in (None, "auto")}
    )


def _announce(folder: Folder, work: Work) -> None:
    plan, size = work.plan, row_bytes(work.plan.settings.dimension)
    documents, skipped = sum(part.documents for part in plan.parts), sum(part.skipped for part in plan.parts)
    say(
        f"{plan.rows:,} rows of width {plan.settings.dimension} from {documents:,} documents"
        f"{f' ({skipped:,} records skipped)' if skipped else ''}: {human_bytes(plan.rows * size)} on disk, "
        f"{len(work.missing)} of {len(plan.cuts)} shards to do in {plan.settings.dtype}."
    )
    need = sum(shard.rows for shard in work.missing) * size
    if folder.is_local and need > (free := shutil.disk_usage(folder.root).free):
        raise UserError(
            f"The shards need {human_bytes(need)}, but the disk of {folder} has {human_bytes(free)} free. "
            "Free some space, or move the store, then rerun the command."
        )
