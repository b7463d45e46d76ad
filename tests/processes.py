"""Run the commands as real processes, forked from one that has already paid for the imports."""

import importlib
import json
import multiprocessing
import os
import runpy
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path

ENTRY_POINTS = {
    "build-datastore": ("datastore.cli", "main"),
    "build-index": ("index.cli", "build_index_main"),
    "knn-lm": ("index.cli", "knn_lm_main"),
}
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    ["datastore.build", "datastore.saver", "transformers.models.gpt2.modeling_gpt2", "index.lm.evaluate"]
)


def _main(argv, environment, logs, directory):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(directory)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a run in the background inherits it ignored
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(Path(logs, name), os.O_WRONLY | os.O_CREAT), descriptor)
    sys.argv = argv
    if argv[0] in ENTRY_POINTS:
        module, function = ENTRY_POINTS[argv[0]]
        getattr(importlib.import_module(module), function)()
    else:
        runpy.run_path(argv[0], run_name="__main__")


class Process:
    """A command or a Python script, started at once."""

    def __init__(self, *argv, env=None, cwd=None):
        self._logs = tempfile.TemporaryDirectory()
        arguments = (list(map(str, argv)), os.environ | (env or {}), self._logs.name, cwd or Path.cwd())
        self._process = _FORKS.Process(target=_main, args=arguments)
        self._process.start()
        self.pid = self._process.pid

    @property
    def running(self):
        return self._process.is_alive()

    def wait(self):
        self._process.join(300)
        if self.running:
            self._process.kill()
            raise TimeoutError("the command hangs")
        self.status = self._process.exitcode
        logs = [Path(self._logs.name, name) for name in ("out", "err")]
        self.stdout, self.stderr = (log.read_text() if log.exists() else "" for log in logs)
        return self

    def result(self):
        """The JSON that a successful command printed."""
        assert self.wait().status == 0, self.stderr
        return json.loads(self.stdout)

    def error(self):
        """What a refused command said."""
        assert self.wait().status == 1, self.stderr
        assert "Traceback" not in self.stderr, self.stderr
        return self.stderr


def run_json(*argv, **more):
    return Process(*argv, "--json", **more).result()


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def start_ranks(count, *argv, cwd=lambda rank: None):
    """One process per rank, with the variables that a launcher such as torchrun or Slurm sets."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    return [
        Process(*argv, env=shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}, cwd=cwd(rank))
        for rank in range(count)
    ]


def run_ranks(count, *argv, **more):
    main, *others = start_ranks(count, *argv, "--json", **more)
    result = main.result()
    assert [(rank.wait().status, rank.stdout) for rank in others] == [(0, "")] * len(others)
    return result


def wait_until(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.running, process.wait().stderr
        assert time.monotonic() < deadline
        time.sleep(0.002)
