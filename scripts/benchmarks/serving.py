"""The service beside the Python API, and under a long mixed load."""

import itertools
import json
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import httpx
import psutil
import tyro

from datastore.corpus.config import CorpusOptions
from datastore.corpus.documents import read_documents
from datastore.corpus.sources import find_sources


@dataclass(frozen=True, kw_only=True)
class Options:
    store: Path
    """An indexed store of a causal model. The soak appends to a copy."""
    corpus: Path
    """Records with a text field, which the prompts are cut from."""
    part: Literal["speed", "soak"] = "speed"
    clients: int = 16
    new_tokens: int = 48
    seconds: float = 600
    """The length of the soak."""
    pause: float = 1.5
    """The mean seconds between two requests of one client in the soak."""


def run(options: Options) -> dict[str, Any]:
    documents = read_documents(find_sources([str(options.corpus)], CorpusOptions()), CorpusOptions())
    texts = (document.text for document in itertools.islice(filter(None, documents), 100))
    words = " ".join(texts).split()
    return speed(options, words) if options.part == "speed" else soak(options, words)


def excerpt(words: list[str], rng: random.Random, most: int) -> str:
    start = rng.randrange(len(words) - most)
    return " ".join(words[start : start + rng.randint(most // 4, most)])


@contextmanager
def serving(store: Path) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    command = [sys.executable, "-c", "from index.cli import knn_lm_main; knn_lm_main()", "serve", str(store)]
    with tempfile.NamedTemporaryFile("r") as log:
        process = subprocess.Popen([*command, "--port=0", "--dtype=float32"], stderr=log)
        try:
            while not (found := re.search(r"Serving .* at (\S+)\n", said := Path(log.name).read_text())):
                assert process.poll() is None, said
                time.sleep(0.2)
            with httpx.Client(base_url=found[1], timeout=600, trust_env=False) as http:
                yield http, psutil.Process(process.pid)
        finally:
            process.terminate()
            process.wait()


def streamed(http: httpx.Client, prompt: str, new_tokens: int) -> tuple[str, int]:
    """A greedy completion and its length. Streaming is the costlier way to ask."""
    body = {
        "prompt": prompt,
        "max_tokens": new_tokens,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    with http.stream("POST", "/v1/completions", json=body) as response:
        lines = [line for line in response.raise_for_status().iter_lines() if line.startswith("data: {")]
    *chunks, last = (json.loads(line.removeprefix("data: ")) for line in lines)
    return "".join(chunk["choices"][0]["text"] for chunk in chunks), last["usage"]["completion_tokens"]


def python_api(store: Path, new_tokens: int) -> Callable[[str], tuple[str, int]]:
    """`generate` inside `KnnLM`, on a model loaded with the same fast layers as the server's."""
    import index
    from datastore.ranks import Ranks
    from datastore.reader import Store
    from index.lm.config import StoredModelOptions
    from index.lm.generate import continue_prompts, decode_after, encode_prompt
    from index.lm.scoring import load_stored_model

    loaded = load_stored_model(
        Store(store).settings, StoredModelOptions(dtype="float32"), Ranks(alone=True).device
    )
    knn = index.KnnLM(loaded.model, store)

    def complete(text: str) -> tuple[str, int]:
        prompt = encode_prompt(loaded, text)
        with knn:
            [ids] = continue_prompts(loaded, [prompt], new_tokens)
        return decode_after(loaded, prompt, ids), len(ids)

    return complete


def speed(options: Options, words: list[str]) -> dict[str, Any]:
    prompts = [excerpt(words, random.Random(seed), 24) for seed in range(options.clients)]
    answers: dict[str, list[tuple[str, int]]] = {"python": [], "one_client": []}
    seconds: dict[str, float] = dict.fromkeys(answers, 0.0)
    with serving(options.store) as (http, _), ThreadPoolExecutor(options.clients) as pool:
        ways = {
            "python": python_api(options.store, options.new_tokens),
            "one_client": lambda prompt: streamed(http, prompt, options.new_tokens),
        }
        for way in ways.values():
            way(prompts[0])
        for prompt, name in itertools.product(prompts, ways):  # in turns, so that both meet the same noise
            began = time.perf_counter()
            answers[name].append(ways[name](prompt))
            seconds[name] += time.perf_counter() - began
        began = time.perf_counter()
        answers["all_clients"] = list(pool.map(ways["one_client"], prompts * 3))
        seconds["all_clients"] = time.perf_counter() - began
    rates = {name: sum(count for _, count in answers[name]) / seconds[name] for name in answers}
    served = answers["one_client"] + answers["all_clients"]
    return {
        "clients": options.clients,
        "tokens_per_second": {name: round(rate, 1) for name, rate in rates.items()},
        "one_client_over_python": round(rates["one_client"] / rates["python"], 2),
        "all_clients_over_one": round(rates["all_clients"] / rates["one_client"], 2),
        "completions": len(served),
        "same_as_python": sum(a == b for a, b in zip(served, itertools.cycle(answers["python"]))),
    }


def mixed_request(http: httpx.Client, words: list[str], rng: random.Random, new_tokens: int) -> int | str:
    """The status of one request of a random kind."""
    prompt = {"prompt": excerpt(words, rng, 24), "max_tokens": rng.randint(1, new_tokens)}
    route, body = rng.choice(
        [
            ("completions", prompt),
            ("completions", prompt | {"stream": True, "temperature": 1, "top_p": 0.9}),
            ("completions", prompt | {"echo": True, "logprobs": 5, "k": rng.randint(1, 256)}),
            ("completions", prompt | {"stream": True, "knn_weight": rng.random(), "user": "leaves"}),
            ("score", {"text": excerpt(words, rng, 200)}),
            ("neighbors", {"text": prompt["prompt"]}),
        ]
    )
    try:
        with http.stream("POST", f"/v1/{route}", json=body) as response:
            failed = "user" not in body and response.read().count(b'"type":"server_error"')
            return 500 if failed else response.status_code
    except httpx.TransportError as error:
        return type(error).__name__


def soak(options: Options, words: list[str]) -> dict[str, Any]:
    with (
        tempfile.TemporaryDirectory() as scratch,
        serving(shutil.copytree(options.store, Path(scratch, "store"))) as (http, process),
        ThreadPoolExecutor(options.clients) as pool,
    ):
        end = time.monotonic() + options.seconds

        def client(seed: int) -> Counter[int | str]:
            rng, statuses = random.Random(seed), Counter[int | str]()
            while time.monotonic() < end:
                statuses[mixed_request(http, words, rng, options.new_tokens)] += 1
                time.sleep(rng.expovariate(1 / options.pause))
            return statuses

        def rows() -> int:
            return int(http.get("/v1/models").json()["data"][0]["rows"])

        def megabytes() -> int:
            """The median resident memory over a tenth of the soak."""
            samples = []
            for _ in range(20):
                time.sleep(options.seconds / 200)
                samples.append(process.memory_info().rss)
            return round(statistics.median(samples) / 1e6)

        clients, before = pool.map(client, range(options.clients)), rows()
        memory = [megabytes() for _ in range(5)]
        job = http.post("/v1/jobs", files={"files": ("added.txt", " ".join(words[:2000]))}).json()
        memory += [megabytes() for _ in range(5)]
        return {
            "seconds": options.seconds,
            "statuses": {str(status): count for status, count in sum(clients, Counter()).items()},
            "append": http.get(f"/v1/jobs/{job['id']}").json()["status"],
            "rows": [before, rows()],
            "megabytes_by_tenth": memory,
        }


if __name__ == "__main__":
    print(json.dumps(run(tyro.cli(Options))))
