"""Messages and progress bars. Both go to stderr, so that stdout holds only the result."""

import sys
import threading

from tqdm import tqdm

# Its own lock is for processes too, and starts a helper process that complains when this one is killed.
tqdm.set_lock(threading.RLock())


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def progress(label: str, total: int | None, unit: str = "rows", done: int = 0, show: bool = True) -> tqdm:
    """A bar with rate and time left, redrawn seldom when stderr is a log file."""
    return tqdm(
        desc=label,
        total=total,
        initial=done,
        unit=f" {unit}",
        unit_scale=True,
        disable=not show,
        dynamic_ncols=True,
        mininterval=0.2 if sys.stderr.isatty() else 10,
    )


def human_bytes(size: float) -> str:
    return str(tqdm.format_sizeof(size, "B"))
