import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import numpy as np
import pytest

from datastore.corpus.config import CorpusOptions
from datastore.corpus.sources import find_sources, locations
from datastore.errors import UserError
from tests.datastore.corpus.reading import texts, write
from tests.stores import write_store


def names(*places, **options):
    return [source.name for source in find_sources(list(map(str, places)), CorpusOptions(**options))]


def test_folders_and_globs_come_in_natural_order(tmp_path):
    for name in (
        "s10.txt",
        "s2.txt",
        "s1/b.txt",
        "s1/a.txt",
        ".hidden.txt",
        ".git/x.txt",
        "__pycache__/a.txt",
    ):
        write(tmp_path / "c" / name, "x")

    assert names(tmp_path / "c") == ["c/s1/a.txt", "c/s1/b.txt", "c/s2.txt", "c/s10.txt"]
    assert names(tmp_path / "c/*.txt") == ["s2.txt", "s10.txt"]
    for pattern in ("*", "**", "**/*", "**/*.txt"):
        assert names(tmp_path / "c" / pattern) == ["s1/a.txt", "s1/b.txt", "s2.txt", "s10.txt"]


def test_named_files_keep_their_order_whatever_their_names(tmp_path):
    files = [write(tmp_path / name, "x") for name in ("z[1].txt", ".a.txt", "é b.txt")]
    assert names(*files) == ["z[1].txt", ".a.txt", "é b.txt"]


def test_links_are_followed(tmp_path):
    write(tmp_path / "real/a.txt", "twelve bytes")
    (tmp_path / "c").mkdir()
    (tmp_path / "c/file.txt").symlink_to(tmp_path / "real/a.txt")
    (tmp_path / "c/folder").symlink_to(tmp_path / "real")

    found = find_sources([str(tmp_path / "c")], CorpusOptions())

    assert [(source.name, source.size) for source in found] == [("c/file.txt", 12), ("c/folder/a.txt", 12)]


def test_a_store_inside_the_corpus_is_not_corpus(tmp_path):
    write(tmp_path / "c/a.json", '"x"')
    write(tmp_path / "c/shop/store.json", '"a shop"')
    write_store(tmp_path / "c/out", np.ones((2, 4)), np.ones(2))

    assert names(tmp_path / "c") == ["c/a.json", "c/shop/store.json"]
    assert names(tmp_path / "c/**/*.json") == ["a.json", "shop/store.json"]


@pytest.mark.parametrize("place, cause", [("no.txt", "does not exist"), ("*.no", "empty"), ("", "empty")])
def test_nothing_to_read_is_an_error(tmp_path, place, cause):
    with pytest.raises(UserError, match=cause):
        names(tmp_path / place)


def test_the_digest_follows_content_alone(tmp_path):
    a, b, c = (write(tmp_path / name, text) for name, text in zip("abc", ["x", "x", "y"], strict=True))

    def digest(*files, **options):
        return find_sources(list(map(str, files)), CorpusOptions(**options))[0].digest()

    assert digest(a) == digest(b) != digest(c)
    assert digest(a, b, parallel=True) != digest(a, c, parallel=True)


def test_urls(tmp_path):
    fsspec.filesystem("memory").pipe({"/sources/10.txt": b"ten", "/sources/9.txt": b"nine"})
    assert texts("memory://sources") == texts("memory://sources/*.txt") == ["nine", "ten"]

    write(tmp_path / "a.jsonl.gz", '{"text": "served"}')
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/a.jsonl.gz?signature=a.b"
            assert texts(url) == ["served"]
            assert names(url) == ["a.jsonl.gz"]
        finally:
            server.shutdown()


def test_an_iterable_is_spooled_for_the_block():
    documents = ["one\r\nline", {"text": "two é", "other": object()}, None, {"text": np.str_("three")}]
    with locations(iter(documents)) as (spool,):
        assert texts(spool) == ["one\r\nline", "two é", None, "three"]
    with pytest.raises(UserError, match="does not exist"):
        texts(spool)


def test_a_mapping_is_not_taken_for_its_keys():
    with pytest.raises(UserError, match="keys"), locations({"train": ["a"]}):
        pass


def test_datasets_need_an_explicit_split(tmp_path):
    import datasets

    rows = {"train": [f"row {number}" for number in range(12)], "test": ["held out"]}
    splits = datasets.DatasetDict({name: datasets.Dataset.from_dict({"text": rows[name]}) for name in rows})
    splits.save_to_disk(tmp_path, num_shards={"train": 12, "test": 1})

    assert texts(tmp_path, dataset_split="train") == texts(tmp_path / "train") == rows["train"]
    with locations(splits["train"].select([3, 1])) as (spool,):
        assert texts(spool) == ["row 3", "row 1"]
    for split in (None, "valid"):
        with pytest.raises(UserError, match="train, test.*--dataset-split"):
            texts(tmp_path, dataset_split=split)


def test_a_dataset_by_name(tmp_path, monkeypatch):
    import datasets

    card = "---\nconfigs:\n- config_name: small\n  data_files:\n  - {split: dev, path: dev.jsonl}\n---\n"
    write(tmp_path / "repository/README.md", card)
    write(tmp_path / "repository/dev.jsonl", '{"text": "from the hub"}\n')
    load = partial(datasets.load_dataset, cache_dir=tmp_path / "cache")
    hub = {"owner/name": str(tmp_path / "repository")}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, config: load(hub[name], config))

    assert texts("owner/name", dataset_config="small", dataset_split="dev") == ["from the hub"]
    with pytest.raises(UserError, match="--dataset-config"):
        texts("owner/name", dataset_config="large")


@pytest.mark.parametrize(
    "options",
    [
        {"source_field": "a"},
        {"text_field": "a", "messages_field": "b"},
        {"parallel": True, "split": "line"},
        {"encoding": "no-such"},
    ],
)
def test_options_that_contradict_each_other(options):
    with pytest.raises(UserError):
        CorpusOptions(**options)


def test_reading_imports_no_model_library():
    code = "import sys, datastore.corpus.encode; sys.exit(bool({'torch', 'transformers'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)
