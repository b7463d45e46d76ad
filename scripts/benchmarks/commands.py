"""Wall time and peak memory of each command as users run it, on a small store and one ten times as large."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro

from datastore.checksums import checksum

ONCE = {
    "import the libraries": "python -c 'from transformers import GPT2LMHeadModel; import os; os._exit(0)'",
    "build-datastore --help": "build-datastore --help",
    "knn-lm eval --help": "knn-lm eval --help",
}
FOR_EACH_SIZE = {
    "build": "build-datastore {corpus} --model {model} --max-tokens {tokens} --out store",
    "rerun": "build-datastore {corpus} --model {model} --max-tokens {tokens} --out store",
    "index": "build-index store --no-tune",
    "tune": "knn-lm tune store",
    "eval": "knn-lm eval store {held_out} --max-tokens 4000",
    "generate": "knn-lm generate store --prompt The",
    "targets": "knn-lm targets store --out targets.arrow",
    "inspect": "knn-lm inspect store",
    "verify": "knn-lm verify store",
    "export": "knn-lm export store --format memory-decoder --out exported",
    "import": "knn-lm import exported --model {model} --out imported",
    "append": "build-datastore {held_out} --max-tokens 4000 --out store --append",
    "index the appended rows": "build-index store --no-tune",
}


@dataclass(frozen=True)
class Options:
    corpus: tyro.conf.Positional[Path]
    held_out: tyro.conf.Positional[Path]
    model: str = "distilbert/distilgpt2"
    tokens: int = 12_000
    """In the small store."""


def measure(command: str, folder: str) -> dict[str, float]:
    name, *arguments = shlex.split(command)
    with tempfile.TemporaryFile() as log:
        began = time.perf_counter()
        process = subprocess.Popen(
            [Path(sys.executable).with_name(name), *arguments], cwd=folder, stdout=log, stderr=log
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        if status:
            log.seek(0)
            raise RuntimeError(f"{command} failed:\n{log.read().decode()}")
    return {"seconds": round(seconds, 2), "peak_megabytes": round(usage.ru_maxrss * 1.024e-3)}


def run(options: Options) -> dict[str, Any]:
    words = {
        "corpus": options.corpus.resolve(),
        "held_out": options.held_out.resolve(),
        "model": options.model,
    }
    quoted = {name: shlex.quote(str(word)) for name, word in words.items()}
    figures: dict[str, Any] = {name: measure(command, ".") for name, command in ONCE.items()}
    for tokens in (options.tokens, 10 * options.tokens):
        with tempfile.TemporaryDirectory() as folder:
            row = {
                name: measure(line.format(tokens=tokens, **quoted), folder)
                for name, line in FOR_EACH_SIZE.items()
            }
            began = time.perf_counter()
            for shard in Path(folder).glob("store/shards/*"):
                checksum(shard)
            figures[f"{tokens} tokens"] = row | {
                "read and hash the shards": {"seconds": time.perf_counter() - began}
            }
    return figures


if __name__ == "__main__":
    print(json.dumps(run(tyro.cli(Options))))
