"""From what the user names to the files of the corpus, in order."""

import functools
import glob
import json
import os
import posixpath
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from datastore.corpus.config import Corpus, CorpusOptions
from datastore.errors import UserError
from datastore.manifest import SETTINGS
from datastore.progress import say
from datastore.storage import resolve


@dataclass(frozen=True)
class Source:
    """A file of the corpus, or two parallel ones."""

    name: str
    """Its path from the folder that holds what the user named."""
    size: int
    """Bytes as stored, the target's included."""
    fs: Any
    path: str
    target: Source | None = None

    @contextmanager
    def open(self) -> Iterator[Any]:
        try:
            with self.fs.open(self.path, "rb") as file:
                yield file
        except OSError as error:
            raise UserError(
                f"Cannot read {self.name}: {error}. Check that it is whole and readable."
            ) from error

    def digest(self) -> str:
        """A hash of the content alone."""
        digest = xxhash.xxh3_128()
        with self.open() as file:
            while data := file.read(1 << 22):
                digest.update(data)
        if self.target:
            digest.update(self.target.digest().encode())
        return digest.hexdigest()


@contextmanager
def locations(corpus: Corpus) -> Iterator[tuple[str, ...]]:
    """The corpus as locations. Documents are spooled to a file, which can be hashed and read again."""
    if isinstance(corpus, str | os.PathLike):
        yield (os.fspath(corpus),)
    elif isinstance(corpus, list | tuple) and all(isinstance(item, str | os.PathLike) for item in corpus):
        yield tuple(map(os.fspath, corpus))
    else:
        with tempfile.TemporaryDirectory(prefix="knn-corpus-") as folder:
            file = Path(folder, "documents.jsonl")
            _spool(corpus, file)
            yield (str(file),)


def _spool(documents: Iterable[Any], file: Path) -> None:
    if isinstance(documents, Mapping) or hasattr(documents, "iterrows"):
        raise UserError(
            f"Iterating a {type(documents).__name__} gives its keys, not documents. "
            "Pass one split, one column or a list of records."
        )
    encode = json.JSONEncoder(default=_as_json).encode
    with file.open("w", encoding="ascii") as out:
        for document in documents:
            if isinstance(document, os.PathLike):
                raise UserError(f"The corpus yields the path {document} as a document. Pass paths in a list.")
            out.write(encode(document) + "\n")


def _as_json(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    # Dates and images are harmless beside the text, and this form is refused in its place.
    return dict(value) if isinstance(value, Mapping) else [type(value).__name__]


def find_sources(locations: Sequence[str], options: CorpusOptions) -> list[Source]:
    """The files that the locations name, in corpus order."""
    if not locations:
        raise UserError("No corpus was given. Name a file, folder, glob or URL.")
    sources = [source for location in locations for source in _find(location, options)]
    return _paired(sources) if options.parallel else sources


def _find(location: str, options: CorpusOptions) -> list[Source]:
    fs, path = resolve(location)
    try:
        if location and fs.exists(path):
            base, entries = posixpath.dirname(path.partition("?")[0]), [fs.info(path) | {"name": path}]
        elif glob.has_magic(path):
            base, entries = _matches(fs, path)
        elif options.dataset_config or options.dataset_split:
            return _hub_dataset(location, options)
        else:
            raise UserError(
                f"The corpus {location[:200]!r} does not exist. Check the path. "
                "For a Hugging Face dataset, add --dataset-split."
            )
        files = [file for entry in entries for file in _files(fs, entry, options)]
    except UserError:
        raise
    except Exception as error:  # each fsspec driver raises its own classes
        raise UserError(f"Cannot list {location[:200]}: {error}. Check the path and your access.") from error
    if not files:
        raise UserError(f"The corpus {location} is empty: it names no files. Check the path.")
    return [Source(_name(file["name"], base), file["size"] or 0, fs, file["name"]) for file in files]


def _name(path: str, base: str) -> str:
    name = path.removeprefix(base).lstrip("/")
    return name.partition("?")[0] if "://" in path else name  # a URL's query may hold a secret


def _matches(fs: Any, pattern: str) -> tuple[str, list[dict[str, Any]]]:
    """The folder that a glob starts from, and what it matches. As in a shell, hidden files are left out."""
    base = posixpath.dirname(re.split(r"[*?\[]", pattern)[0])
    found = fs.glob(pattern, detail=True)

    @functools.cache
    def in_store(folder: str) -> bool:
        return len(folder) > len(base) and (_is_store(fs, folder) or in_store(posixpath.dirname(folder)))

    def hidden(path: str) -> int:
        return sum(map(_is_hidden, path.split("/")))

    names = [n for n in found if hidden(n) <= hidden(pattern) and not in_store(posixpath.dirname(n))]
    if "**" in pattern and pattern.endswith("*"):  # the files of matching folders match too
        names = [name for name in names if found[name]["type"] != "directory"]
    return base, [found[name] | {"name": name} for name in sorted(names, key=_natural)]


def _files(fs: Any, entry: dict[str, Any], options: CorpusOptions) -> Iterator[dict[str, Any]]:
    """A file itself, or the corpus files under a folder."""
    path = entry["name"].rstrip("/")
    if entry.get("islink"):
        entry = fs.info(os.path.realpath(path)) | {"name": path}
    if entry["type"] == "file":
        yield entry
        return
    if entry["type"] != "directory":
        raise UserError(f"{path} is a pipe or device, and a corpus is read twice. Save it to a file first.")
    listing = [child for child in fs.ls(path, detail=True) if child["name"].rstrip("/") != path]
    children = {posixpath.basename(child["name"].rstrip("/")): child for child in listing}
    if SETTINGS in children and _is_store(fs, path):
        say(f"Leaving out {path}, which is a store.")
        return
    if "dataset_dict.json" in children:
        names = [_split(path, json.loads(fs.cat_file(f"{path}/dataset_dict.json"))["splits"], options)]
    elif {"state.json", "dataset_info.json"} <= children.keys():
        names = [file["filename"] for file in json.loads(fs.cat_file(f"{path}/state.json"))["_data_files"]]
    else:
        names = sorted((name for name in children if not _is_hidden(name)), key=_natural)
    for name in names:
        yield from _files(fs, children.get(name) or fs.info(f"{path}/{name}"), options)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__pycache__", "__MACOSX", "_SUCCESS")


def _is_store(fs: Any, folder: str) -> bool:
    file = f"{folder}/{SETTINGS}"
    return fs.isfile(file) and b'"fingerprint"' in fs.cat_file(file, start=0, end=1 << 16)


def _natural(path: str) -> tuple[list[list[Any]], str]:
    """A sort key under which shard 2 comes before shard 10."""
    parts = [re.split("([0-9]+)", part) for part in path.split("/")]
    return [[int(run) if odd % 2 else run for odd, run in enumerate(part)] for part in parts], path


def _split(dataset: str, splits: list[str], options: CorpusOptions) -> str:
    if options.dataset_split is None and len(splits) == 1:
        return splits[0]
    if options.dataset_split is None or options.dataset_split not in splits:
        raise UserError(
            f"The dataset {dataset} has the splits {', '.join(splits)}. Choose one with --dataset-split."
        )
    return options.dataset_split


def _hub_dataset(name: str, options: CorpusOptions) -> list[Source]:
    """The Arrow files that the datasets library keeps of one split."""
    try:
        import datasets
    except ImportError:
        raise UserError(
            f"{name} is not a file. To load it as a Hugging Face dataset, install knn-datastore[datasets]."
        ) from None
    try:
        splits = datasets.load_dataset(name, options.dataset_config)
    except Exception as error:  # the hub client and each builder raise their own classes
        raise UserError(
            f"{name} is not a file, and did not load as a Hugging Face dataset: {error} "
            "Check the name and --dataset-config."
        ) from error
    split = _split(name, list(splits), options)
    fs, _ = resolve("/")
    paths = [file["filename"] for file in splits[split].cache_files]
    return [Source(f"{name}/{split}-{i:05d}.arrow", fs.size(path), fs, path) for i, path in enumerate(paths)]


def _paired(files: list[Source]) -> list[Source]:
    if len(files) % 2:
        raise UserError(f"--parallel got {len(files)} file(s). Name each source file, then its target file.")
    return [
        Source(source.name, source.size + target.size, source.fs, source.path, target)
        for source, target in zip(files[::2], files[1::2], strict=True)
    ]
