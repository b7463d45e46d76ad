"""Start and watch worker processes, for jobs that no launcher started."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
import torch.distributed as dist

from datastore.config import RankOptions
from datastore.errors import UserError
from datastore.ranks import PATIENCE, Ranks


def run_on_ranks[Options: RankOptions, Result](
    job: Callable[[Options, Ranks], Result], options: Options
) -> Result:
    """Run a module-level function on every rank. Returns the main rank's result, or under a launcher
    this rank's."""
    gpus = torch.cuda.device_count()
    spread = getattr(options, "device_map", None) is not None
    workers = options.workers or (1 if spread else max(gpus, 1))
    if spread and int(os.environ.get("WORLD_SIZE", workers)) > 1:
        raise UserError("--device-map spreads one model over the GPUs. Run it as one process.")
    if "WORLD_SIZE" in os.environ:
        return job(options, Ranks())
    if 0 < gpus < workers:
        raise UserError(f"--workers {workers} is more than the {gpus} visible GPUs. Give at most {gpus}.")
    if workers == 1:
        return job(options, Ranks())
    result: Result = _supervise(pickle.dumps((job, options)), workers)
    return result


def _supervise(task: bytes, workers: int) -> Any:
    processes: dict[Connection, subprocess.Popen[bytes]] = {}
    with tempfile.TemporaryDirectory(prefix="knn-ranks-") as meeting_place:
        try:
            for rank in range(workers):
                pipe, process = _start(rank, workers, meeting_place)
                processes[pipe] = process
            for pipe in processes:
                pipe.send_bytes(task)
            return _collect(processes)[0]
        finally:
            for pipe, process in processes.items():
                process.kill()
                process.wait()
                pipe.close()


def _start(rank: int, workers: int, meeting_place: str) -> tuple[Connection, subprocess.Popen[bytes]]:
    ours, theirs = Pipe()
    threads = max(1, torch.get_num_threads() // workers)
    places = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": workers, "LOCAL_WORLD_SIZE": workers}
    environment = {name: str(value) for name, value in places.items()} | {
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": str(threads),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    # Not multiprocessing, whose children run the caller's script again. Their own process group leaves
    # Ctrl-C to us.
    command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), meeting_place]
    with theirs:
        return ours, subprocess.Popen(
            command, env=os.environ | environment, pass_fds=[theirs.fileno()], process_group=0
        )


def _collect(processes: dict[Connection, subprocess.Popen[bytes]]) -> list[Any]:
    """Every rank's result. The first failure is raised at once."""
    results: dict[Connection, Any] = {}
    while waiting := [pipe for pipe in processes if pipe not in results]:
        ready = wait(waiting)
        for rank, (pipe, process) in enumerate(processes.items()):
            if pipe not in ready:
                continue
            try:
                results[pipe] = pipe.recv()
            except EOFError, ConnectionError:
                status = process.wait()
                cause = f"signal {signal.Signals(-status).name}" if status < 0 else f"exit status {status}"
                raise UserError(f"Rank {rank} died with {cause}. Rerun the command to resume.") from None
        # Deaths come first, above: the other ranks' errors only follow from them.
        for result in results.values():
            if isinstance(result, Exception):
                raise result
    return [results[pipe] for pipe in processes]


def _work(pipe: Connection, meeting_place: str) -> None:
    job, options = pickle.loads(pipe.recv_bytes())

    def end_with_supervisor() -> None:
        pipe.poll(None)
        os._exit(1)

    watcher = threading.Thread(target=end_with_supervisor, daemon=True)
    watcher.start()
    rank, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    try:
        backend = "nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, f"file://{meeting_place}/ranks", PATIENCE, count, rank)
        pipe.send(job(options, Ranks()))
    except (UserError, OSError) as error:
        pipe.send(error)
    except Exception:
        pipe.send(RuntimeError(f"Rank {rank} failed:\n{traceback.format_exc()}"))
    watcher.join()


if __name__ == "__main__":
    _work(Connection(int(sys.argv[1])), sys.argv[2])
