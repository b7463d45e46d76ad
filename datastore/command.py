"""Turn a function of one options dataclass into a command, with its exit status and --json."""

import dataclasses
import errno
import gc
import io
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any, cast

import orjson
import tyro

from datastore.errors import UserError

STYLE = (tyro.conf.FlagCreatePairsOff,)
INTERRUPTED, TERMINATED = 128 + signal.SIGINT, 128 + signal.SIGTERM


@dataclasses.dataclass(frozen=True)
class Output:
    json: bool = False
    """Print the result as one JSON object."""


def parse(name: str, kind: Any, args: list[str]) -> tuple[Any, bool]:
    """The options of a command, and whether it is to print JSON."""
    flags: Any = dataclasses.make_dataclass("Flags", [], bases=(Output, kind), frozen=True, kw_only=True)
    parsed: dict[str, Any] = vars(
        tyro.cli(flags, prog=name, description=kind.__doc__, args=args, config=STYLE)
    )
    as_json = parsed.pop("json")
    return kind(**parsed), as_json


def run_command(name: str, kind: type, find: Callable[[], Callable[[Any], Any]], args: list[str]) -> None:
    """Parse `args` as a `kind`, and call the function that `find` imports. --help never calls `find`."""
    cast(io.TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")  # not every terminal has λ
    with _plain_exit():
        options, as_json = parse(name, kind, args)
        with redirect_stdout(sys.stderr):
            result = _imported(find)(options)
        if result is not None and os.environ.get("RANK", "0") == "0":
            print(
                orjson.dumps(result, option=orjson.OPT_SERIALIZE_NUMPY).decode() if as_json else result,
                flush=True,
            )
        sys.exit(getattr(result, "exit_status", 0))


def _imported(find: Callable[[], Callable[[Any], Any]]) -> Callable[[Any], Any]:
    # torch and transformers make millions of lasting objects, which the collector would scan again and again.
    gc.disable()
    function = find()
    gc.freeze()
    gc.enable()
    return function


@contextmanager
def _plain_exit() -> Iterator[None]:
    """Say in a line what went wrong, and leave without the second that unloading torch takes."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(TERMINATED))
    try:
        yield
    except UserError as error:
        _leave(1, f"error: {error}")
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Free some disk space" if full else "Fix that"
        _leave(1, f"error: {error}. {remedy}, then rerun the command: finished work is kept.")
    except KeyboardInterrupt:
        _leave(INTERRUPTED, "Interrupted. Rerun the command to resume.")
    except SystemExit as stop:
        status = int(stop.code or 0)
        _leave(status, "Terminated. Rerun the command to resume." if status == TERMINATED else "")


def _leave(status: int, message: str) -> None:
    with suppress(OSError):  # such as a closed pipe
        print(f"\n{message}\n" if message else "", end="", file=sys.stderr, flush=True)
        sys.stdout.flush()
    os._exit(status)
