"""Every stage beside its baseline, offline: models come from configs, and tokens and keys are generated."""

import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import transformers
import tyro
from matplotlib.figure import Figure
from tokenizers import Tokenizer, models

from datastore.reader import Store
from index.build import make_index
from index.config import IndexOptions
from scripts.benchmarks import building, searching, synthetic
from scripts.benchmarks.indexing import fill_usual, train_usual
from scripts.benchmarks.usual import DEVICE, DTYPES, ON_GPU, now

LLAMA_1B = transformers.LlamaConfig(
    vocab_size=128256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    tie_word_embeddings=True,
)
# Each model, and how many windows of 1,024 tokens it runs.
MODELS = (
    {"GPT-2 small": (transformers.GPT2Config(), 16384), "1B model": (LLAMA_1B, 4096)}
    if ON_GPU
    else {"GPT-2 small": (transformers.GPT2Config(), 24)}
)


@dataclass(frozen=True)
class Options:
    out: Path = Path("bench-output")
    """Where results.json and chart.png go."""
    scratch: Path | None = None
    """A folder on the disk to measure. On a GPU it needs 35 GB."""


def keys_figures(config: Any, windows: int, scratch: Path | None) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        with DEVICE:
            transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(name)
        letters = Tokenizer(models.BPE({chr(code): code for code in range(128)}, []))
        transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(name)
        ids = np.random.default_rng(0).integers(config.vocab_size, size=(windows, 1024), dtype=np.int32)
        table = pa.table({"input_ids": list(ids), "labels": list(np.where(np.arange(1024) < 512, -100, ids))})
        corpus = f"{name}/windows.arrow"
        with pa.ipc.new_stream(corpus, table.schema) as stream:
            stream.write_table(table, 256)
        sizes = (32,) if ON_GPU else (1, 2)
        options = building.Options(
            corpus=corpus, model=name, dtypes=DTYPES[-1:], batch_sizes=sizes, limits=True, scratch=scratch
        )
        figures: dict[str, Any] = building.run(options)[DTYPES[-1]]
        return figures


def index_figures(store: Store) -> dict[str, Any]:
    """The usual recipe is trained in full. Filling it is timed on a part of the keys, and scaled."""
    began = now()
    usual = train_usual(store)
    trained, part = now(), min(store.rows, 500_000 if ON_GPU else 100_000)
    fill_usual(usual, store, part)
    seconds = trained - began + (now() - trained) * store.rows / part
    built = make_index(IndexOptions(store=store.folder.root, workers=1))
    return {"rows": store.rows, "usual": seconds, "ours": built.seconds, "speedup": seconds / built.seconds}


def draw(speedups: dict[str, float], file: Path) -> None:
    figure = Figure(figsize=(7, 1.2 + 0.4 * len(speedups)), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(speedups), list(speedups.values()), 0.6, color="#2a6fb0"), fmt=" %.1fx")
    axes.axvline(1, color="#444444", linewidth=1)
    hardware = torch.cuda.get_device_name() if ON_GPU else f"{torch.get_num_threads()} CPU cores"
    axes.set(xlabel="Speed relative to the usual recipe, in the same run", title=f"On {hardware}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    figure.savefig(file, dpi=120)


def stages(scratch: Path | None) -> Iterator[tuple[str, dict[str, Any]]]:
    for name, model in MODELS.items():
        yield f"Keys to disk, {name}", keys_figures(*model, scratch)
    sizes = searching.Options()
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        store = synthetic.write_store(Path(name), sizes.rows, sizes.dimension, DEVICE)
        yield f"Index of {sizes.rows:,} keys", index_figures(store)
        queries, truth = searching.questions(store, sizes)
        yield "Exact search", searching.exact_figures(store, queries, truth, sizes)
        if ON_GPU:  # a CPU searches the index with FAISS itself
            yield "IVF search", searching.ivf_figures(store, queries, truth, sizes)


def run(options: Options) -> dict[str, Any]:
    options.out.mkdir(parents=True, exist_ok=True)
    results = {}
    for name, figures in stages(options.scratch):
        results[name] = figures
        (options.out / "results.json").write_text(json.dumps(results, indent=2))
    draw({name: figures["speedup"] for name, figures in results.items()}, options.out / "chart.png")
    return results


if __name__ == "__main__":
    print(json.dumps(run(tyro.cli(Options))))
