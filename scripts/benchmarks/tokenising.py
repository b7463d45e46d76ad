"""Tokenising beside the tokenizer alone, and the rate at which each file format is read."""

import csv
import json
import resource
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import tyro

from datastore.corpus.config import CorpusOptions
from datastore.corpus.documents import read_documents
from datastore.corpus.encode import Encoder
from datastore.corpus.sources import find_sources
from datastore.windows import Windowing

Part = Literal["file", "lines", "formats"]


@dataclass(frozen=True, kw_only=True)
class Options:
    text: Path
    """A text file, such as WikiText's, repeated to make the corpora."""
    model: str = "distilbert/distilgpt2"
    file_megabytes: int = 20
    """The size of the single long file."""
    megabytes: int = 10
    """The size of the other corpora, and of the part that the tokenizer alone is timed on."""
    parts: tuple[Part, ...] = ("file", "lines", "formats")


def run(options: Options) -> dict[str, Any]:
    text = options.text.read_text(encoding="utf-8")
    sample = text * copies(text, options.megabytes)
    sentences = [line for line in sample.replace(" . ", " .\n").split("\n") if line.strip()]
    results: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "corpus.txt")
        if "file" in options.parts:
            with file.open("w", encoding="utf-8") as out:
                out.writelines([text] * copies(text, options.file_megabytes))
            slices = [sample[start : start + 8192] for start in range(0, len(sample), 8192)]
            results["file"] = compare(options.model, file, CorpusOptions(), slices, batch=128)
        if "lines" in options.parts:
            file.write_text("\n".join(sentences), encoding="utf-8")
            results["lines"] = compare(options.model, file, CorpusOptions(split="line"), sentences, 4096)
        if "formats" in options.parts:
            paragraphs = [line for line in sample.split("\n") if line.strip()]
            results["read_megabytes_per_second"] = reading_rates(Path(scratch), paragraphs)
    return results


def copies(text: str, megabytes: int) -> int:
    return -(-megabytes * 10**6 // len(text.encode()))


def compare(model: str, file: Path, options: CorpusOptions, texts: list[str], batch: int) -> dict[str, Any]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)

    def alone() -> float:
        """The Rust tokenizer's fastest call on all cores, from text in memory to lists of ids."""
        started, count = time.perf_counter(), 0
        for start in range(0, len(texts), batch):
            encodings = tokenizer.backend_tokenizer.encode_batch_fast(texts[start : start + batch])
            count += sum(len(encoding.ids) for encoding in encodings)
        return count / (time.perf_counter() - started)

    before = alone()
    encoder = Encoder(tokenizer, Windowing(1024, 512), options, len(tokenizer))
    started, cpu_started, tokens, documents = time.perf_counter(), time.process_time(), 0, 0
    for block in encoder.encode(find_sources([str(file)], options)):
        tokens, documents = tokens + len(block.tokens), documents + len(block.names)
    seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
    baseline = max(before, alone())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "megabytes": round(file.stat().st_size / 1e6, 1),
        "documents": documents,
        "tokens": tokens,
        "seconds": round(seconds, 1),
        "busy_cores": round(cpu_seconds / seconds, 2),
        "tokens_per_second": round(tokens / seconds),
        "tokenizer_alone_tokens_per_second": round(baseline),
        "ratio": round(tokens / seconds / baseline, 2),
        "peak_megabytes": round(peak / 1e6),
    }


def reading_rates(folder: Path, texts: list[str]) -> dict[str, float]:
    """Megabytes of text per second, from the file to documents, on one core."""
    table = pa.table({"text": texts})
    (folder / "a.txt").write_text("\n".join(texts), encoding="utf-8")
    (folder / "a.json").write_text(json.dumps(table.to_pylist()))
    for name in ("a.jsonl", "a.jsonl.gz", "a.jsonl.zst", "a.jsonl.bz2", "a.jsonl.xz"):
        with fsspec.open(folder / name, "wt", compression="infer") as out:
            out.writelines(json.dumps({"text": text}) + "\n" for text in texts)
    with (folder / "a.csv").open("w", newline="", encoding="utf-8") as out:
        csv.writer(out).writerows([["text"], *zip(texts)])
    pq.write_table(table, folder / "a.parquet", use_dictionary=False)
    with pa.ipc.new_stream(folder / "a.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=1000)

    rates, megabytes = {}, (folder / "a.txt").stat().st_size / 1e6
    for file in sorted(folder.glob("a.*")):
        options = CorpusOptions(split="line" if file.suffix == ".txt" else None)
        started = time.perf_counter()
        count = sum(1 for _ in read_documents(find_sources([str(file)], options), options))
        rates[file.name.removeprefix("a.")] = round(megabytes / (time.perf_counter() - started), 1)
        assert count == len(texts)
    return rates


if __name__ == "__main__":
    print(json.dumps(run(tyro.cli(Options))))
