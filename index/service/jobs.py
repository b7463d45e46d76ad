"""Run jobs one at a time, each in its own process, and put their results live."""

import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import filelock

from datastore import records
from datastore.config import BuildOptions, LoadOptions
from datastore.errors import UserError
from datastore.storage import Folder
from index.service.errors import Refusal
from index.service.job import Job, shared_options
from index.service.stores import Stores
from index.service.survey import Survey
from index.service.uploads import Upload, plan_job, save_files
from index.service.worker import Worker

RECORD, LOG = "job.json", "log.txt"
POLL_SECONDS = 0.25
CANCEL_SECONDS = 10


class Jobs:
    """Each job has a folder under `.jobs`, with its record, its files, its log and, if new, its store."""

    def __init__(self, stores: Stores, worker: Worker) -> None:
        self._stores, self._worker, self._root = stores, worker, stores.root / ".jobs"
        self.enabled = stores.root.is_local and not stores.options.read_only
        found = (records.load(self._root / name, RECORD, Job) for name in self._root.sizes() if self.enabled)
        self._jobs = {job.id: job for job in sorted(filter(None, found), key=lambda job: job.created)}
        self._cancelling: set[str] = set()
        self._changed = threading.Condition()
        self._stopping = False
        self._thread = threading.Thread(target=self._run_all, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """A running job is ended, and resumes when a server next starts here."""
        with self._changed:
            self._stopping = True
            self._changed.notify_all()
        self._thread.join(4 * POLL_SECONDS)

    def all(self) -> list[Job]:
        with self._changed:
            return list(self._jobs.values())

    def find(self, name: str) -> Job:
        if name not in self._jobs:
            raise Refusal(404, "There is no such job. /v1/jobs lists them.")
        return self._jobs[name]

    def add(self, upload: Upload) -> Job:
        if not self.enabled:
            raise Refusal(403, "This server takes no uploads: it is read-only, or its stores are remote.")
        if sum(job.is_open for job in self.all()) >= self._stores.options.max_queue:
            raise Refusal(429, "Too many jobs are waiting. Try again later.", "queue_full")
        job = plan_job(upload, self._stores)
        try:
            save_files(upload, job, self._path(job, "files"))
            with self._changed:
                if not job.append and any(other.is_open and other.store == job.store for other in self.all()):
                    raise Refusal(409, f"{job.store} is being built. Wait for that, then append to it.")
                return self._save(job)
        except Exception:
            self._root.remove(job.id)
            raise

    def cancel(self, name: str) -> Job:
        with self._changed:
            job = self.find(name)
            if job.status == "queued":
                return self._close(job, "cancelled")
            if job.is_open and not (job.append and job.stage == "indexing"):
                self._cancelling.add(name)
                self._changed.wait_for(lambda: name not in self._cancelling, CANCEL_SECONDS)
            job = self._jobs[name]
            if job.status == "cancelled" or name in self._cancelling:
                return job
        cause = "Its rows are in the store, and are being indexed" if job.is_open else f"It is {job.status}"
        raise Refusal(409, f"It is too late to cancel this job. {cause}.")

    def _run_all(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._stopping or any(job.is_open for job in self.all()))
                if self._stopping:
                    return
                job = next(job for job in self.all() if job.is_open)
                job = self._jobs[job.id] = replace(job, status="running")
            try:
                # Another server on this folder may have taken up the same job.
                with filelock.FileLock(self._path(job, ".lock")):
                    saved = records.load(self._root / job.id, RECORD, Job) or job
                    if saved.is_open:
                        self._run(self._save(job))
                    else:
                        self._save(saved)
            except Exception as error:
                if not isinstance(error, UserError):
                    logging.getLogger(__name__).exception("A job failed.")
                with suppress(OSError):  # such as a full disk. It is still failed in memory.
                    self._close(self._jobs[job.id], "failed", str(error))

    def _run(self, job: Job) -> None:
        place, built = self._stores.location(job.store), self._path(job, "store")
        # A new store is built aside, and moved into place whole. A restart may find it moved.
        if job.append or built.exists() or not Folder(place).exists():
            if not self._build(job, place if job.append else str(built)):
                return
            if not job.append:
                built.rename(Folder(place).root)
        with ThreadPoolExecutor(1) as short_lived:  # idle OpenMP threads would slow the worker's own
            searcher = short_lived.submit(self._stores.open, place).result()
        self._worker.call(lambda: self._stores.go_live(job.store, searcher))
        self._close(self._jobs[job.id], "done")

    def _build(self, job: Job, out: str) -> bool:
        """Whether the job's process finished, rather than being cancelled or stopped."""
        server = self._stores.options
        given: dict[str, Any] = shared_options(server, LoadOptions) | job.options
        if job.append:
            given["dtype"] = "auto"  # the store's
        build = BuildOptions(
            corpus=tuple(str(self._path(job, "files") / name) for name in job.files),
            out=out,
            model=job.model,
            append=job.append,
            **given,
        )
        survey = Survey(build)
        while not self._stopping:
            status, problem = self._watch(job, build, survey)
            if status == 0:
                return True
            if self._stopping or status == -signal.SIGTERM:  # a service manager signals every process at once
                continue
            undone = not job.append or survey.undo()
            if status is not None:
                raise UserError(
                    problem or f"The job's process ended with status {status}. See {self._path(job, LOG)}."
                )
            if undone:
                self._close(self._jobs[job.id], "cancelled")
                break
            self._save(replace(job, **survey.progress()))  # cancelled just too late, so it goes on
        return False

    def _watch(self, job: Job, build: BuildOptions, survey: Survey) -> tuple[int | None, str]:
        """Run the process. Returns its exit status, or None if it was ended here, and its error message."""
        command = [sys.executable, "-P", "-m", "index.service.job"]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with (
            self._path(job, LOG).open("ab") as log,
            subprocess.Popen(command, env=environment, stderr=log, process_group=0, **pipes) as process,
        ):
            assert process.stdin and process.stdout
            pickle.dump((build, self._stores.options), process.stdin)
            process.stdin.flush()
            while not (self._stopping or job.id in self._cancelling):
                with suppress(subprocess.TimeoutExpired):
                    process.wait(POLL_SECONDS)
                with self._changed:
                    self._jobs[job.id] = replace(job, **survey.progress())
                if process.returncode is not None:
                    return process.returncode, process.stdout.read().decode(errors="replace").strip()
            process.kill()
        return None, ""

    def _close(self, job: Job, status: Any, error: str | None = None) -> Job:
        with self._changed:
            job = self._save(replace(job, status=status, stage=None, error=error))
            for name in ("files", "store"):
                (self._root / job.id).remove(name)
        return job

    def _save(self, job: Job) -> Job:
        with self._changed:
            self._jobs[job.id] = job
            if not job.is_open or job.stage == "indexing":
                self._cancelling.discard(job.id)
            self._changed.notify_all()
            records.save(self._root / job.id, RECORD, job)
        return job

    def _path(self, job: Job, name: str) -> Path:
        return Path(self._root.path(job.id), name)
