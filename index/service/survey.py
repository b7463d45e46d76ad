"""How far a build has come, read from its store, so that it holds for any ranks and across restarts."""

from pathlib import PurePosixPath
from typing import Any

from datastore import records
from datastore.config import BuildOptions
from datastore.corpus.sources import find_sources, locations
from datastore.manifest import MANIFEST, Manifest, receipt_name
from datastore.plan import Plan, corpus_folder, load_plans, plan_name
from datastore.storage import Folder
from datastore.tokenise import describe_origin

RANKS_END_SECONDS = 5
"""The ranks of a killed build may hold the store's lock for a moment longer."""


class Survey:
    def __init__(self, build: BuildOptions) -> None:
        self._folder = Folder(build.out)
        with locations(build.corpus) as corpus:
            self._origin = describe_origin(find_sources(corpus, build), build)
        self._plan: Plan | None = None

    def progress(self) -> dict[str, Any]:
        """A job's `stage`, `rows` and `rows_done`."""
        if not (plan := self._find_plan()):
            return {"stage": "tokenising"}
        if self._is_in_store(plan):
            return {"stage": "indexing", "rows": plan.rows, "rows_done": plan.rows}
        receipts = self._folder.sizes("receipts")
        done = [shard for shard in plan.shards() if PurePosixPath(receipt_name(shard.name)).name in receipts]
        return {"stage": "keys", "rows": plan.rows, "rows_done": sum(shard.rows for shard in done)}

    def undo(self) -> bool:
        """Delete an unfinished append, which would bar the next. False if its rows are in the store."""
        with self._folder.locked(RANKS_END_SECONDS):
            if plan := self._find_plan():
                if self._is_in_store(plan):
                    return False
                for shard in plan.shards():
                    self._folder.remove(receipt_name(shard.name))
                    self._folder.remove(shard.name)
                self._folder.sweep("shards")
                self._folder.remove(corpus_folder(plan.number))
            elif manifest := records.load(self._folder, MANIFEST, Manifest):
                number = max(manifest.corpora) + 1
                if not self._folder.exists(plan_name(number)):  # it has tokens at most
                    self._folder.remove(corpus_folder(number))
        return True

    def _find_plan(self) -> Plan | None:
        if self._plan is None:
            self._plan = next((p for p in load_plans(self._folder) if p.origin.is_same(self._origin)), None)
        return self._plan

    def _is_in_store(self, plan: Plan) -> bool:
        manifest = records.load(self._folder, MANIFEST, Manifest)
        return manifest is not None and plan.number in manifest.corpora
