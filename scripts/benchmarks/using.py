"""Evaluation, generation and target export on an indexed store, each beside the usual way."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import tyro

from datastore import Store
from datastore.config import Precision
from datastore.corpus.config import CorpusOptions
from datastore.corpus.sources import find_sources
from index import EvalOptions, MixOptions, Searcher, TargetsOptions, evaluate, write_targets
from index.lm.augmented import Augmented
from index.lm.config import StoredModelOptions
from index.lm.generate import continue_prompts
from index.lm.model import KnnLM
from index.lm.scoring import load_stored_model, read_span
from scripts.benchmarks.indexing import K, usual_index
from scripts.benchmarks.usual import DEVICE, DTYPES, UsualModel, now


@dataclass(frozen=True)
class Options:
    store: tyro.conf.Positional[str]
    held_out: tyro.conf.Positional[str]
    dtypes: tuple[Precision, ...] = DTYPES
    max_tokens: int = 16384
    seconds: float = 6
    """For which each usual recipe is timed."""


class UsualSearch:
    def __init__(self, store: Store, vocabulary: int) -> None:
        self.index, self.values, self.vocabulary = (
            usual_index(store),
            torch.tensor(store.values).long(),
            vocabulary,
        )

    def distribution(self, keys: np.ndarray, skip: int = 0) -> torch.Tensor:
        """(n, vocabulary)."""
        distances, ids = (torch.from_numpy(part[:, skip:]) for part in self.index.search(keys, K))
        return torch.zeros(len(keys), self.vocabulary).scatter_add(
            1, self.values[ids], (-distances).softmax(1)
        )

    def score(
        self, keys: torch.Tensor, values: torch.Tensor, logits: torch.Tensor, kept: torch.Tensor
    ) -> float:
        base = logits.float().log_softmax(-1)[kept].cpu()
        knn = self.distribution(keys.float().cpu().numpy()).log().nan_to_num(neginf=-1e4)
        mixed = torch.logaddexp(base + np.log(0.75), knn + np.log(0.25))
        return float(mixed.gather(1, values.cpu()[:, None]).sum())

    def targets_rate(self, store: Store, file: Path, seconds: float) -> float:
        rows, began = 0, now()
        with pa.OSFile(str(file), "wb") as sink:
            while now() - began < seconds and rows < store.rows:
                _, keys, labels = next(store.batches(rows, rows + 1024))
                records = []
                for dense, label in zip(
                    self.distribution(keys.astype(np.float32), skip=1), labels, strict=True
                ):
                    tokens = dense.nonzero()[:, 0]
                    shares, order = dense[tokens].sort(descending=True)
                    records.append((len(tokens), tokens[order].numpy(), shares.half().numpy(), label))
                columns = [pa.array(column) for column in zip(*records, strict=True)]
                sink.write(pa.record_batch(columns, ["id_cnt", "token_id", "prob", "label"]).serialize())
                rows += len(keys)
        return rows / (now() - began)


def generation(store: Store, options: Options, dtype: Precision) -> dict[str, float]:
    """Tokens per second of the same loaded model, with and without the store, in turns."""
    loaded = load_stored_model(store.settings, StoredModelOptions(dtype=dtype), DEVICE)
    reading = CorpusOptions(max_tokens=32)
    prompt = read_span(
        find_sources([options.held_out], reading), loaded, store.settings, reading
    ).values.tolist()
    knn = KnnLM(loaded.model, Augmented(loaded.model, Searcher(store), MixOptions()))

    def rate() -> float:
        began = now()
        return len(continue_prompts(loaded, [prompt], 64)[0]) / (now() - began)

    bare, ours = [], []
    for _ in range(4):
        bare.append(rate())
        with knn:
            ours.append(rate())
    return {"bare": max(bare), "ours": max(ours), "share": max(ours) / max(bare)}


def beside(usual: float, ours: float) -> dict[str, float]:
    return {"usual": usual, "ours": ours, "speedup": ours / usual}


def run(options: Options) -> dict[str, Any]:
    store = Store(options.store)
    model = UsualModel(store.settings.model, options.held_out, CorpusOptions(max_tokens=options.max_tokens))
    search = UsualSearch(store, model.model.config.vocab_size)
    usual = {
        dtype: max(model.rate(size, dtype, options.seconds / 2, search.score) for size in (1, 2))
        for dtype in options.dtypes
    }
    figures: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as scratch:
        usual_targets = search.targets_rate(store, Path(scratch, "usual"), options.seconds)
        ours = write_targets(
            TargetsOptions(store=options.store, out=Path(scratch, "ours"), temperature=1, workers=1)
        )
        figures["targets"] = beside(usual_targets, ours.rows_per_second)
    for dtype in options.dtypes:
        result = evaluate(
            EvalOptions(
                store=options.store,
                corpus=options.held_out,
                dtype=dtype,
                max_tokens=options.max_tokens,
                workers=1,
            )
        )
        assert result is not None
        figures[f"eval_{dtype}"] = beside(usual[dtype], result.tokens_per_second)
        figures[f"generate_{dtype}"] = generation(store, options, dtype)
    return figures


if __name__ == "__main__":
    print(json.dumps(run(tyro.cli(Options))))
