import csv
import gzip
import io
import json
from unittest.mock import patch

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datastore.corpus import streams
from datastore.corpus.config import CorpusOptions
from datastore.corpus.documents import pair_texts, read_documents
from datastore.corpus.sources import find_sources
from datastore.errors import UserError
from tests.datastore.corpus.reading import documents, texts, write

TRICKY = ["007", "NA", "null", "2020-01-01", 'a "quote", a\ttab', "two\n\nlines\n", " é\u2028\x0c😀 "]
FORMATS = ["jsonl", "json", "csv", "tsv", "parquet", "arrow", "feather"]


def save(path, values):
    """A table of the values, written by the format's usual library."""
    records = [{"id": number, "text": value} for number, value in enumerate(values)]
    table = pa.Table.from_pylist(records, pa.schema({"id": pa.int64(), "text": pa.string()}))
    kind, out = path.suffixes[0], io.BytesIO()
    if kind == ".jsonl":
        return write(path, records)
    if kind == ".json":
        return write(path, json.dumps(records, indent=2, ensure_ascii=False))
    if kind in (".csv", ".tsv"):
        text = io.StringIO()
        csv.writer(text, "excel" if kind == ".csv" else "excel-tab").writerows(
            [("id", "text"), *enumerate(values)]
        )
        return write(path, text.getvalue())
    if kind == ".arrow":
        with pa.ipc.new_stream(out, table.schema) as writer:
            writer.write_table(table, max_chunksize=2)
    else:
        (pq.write_table if kind == ".parquet" else pyarrow.feather.write_feather)(table, out)
    return write(path, out.getvalue())


@pytest.mark.parametrize("suffix", [*FORMATS, "jsonl.gz", "csv.bz2", "json.xz", "jsonl.zst", "arrow.zstd"])
def test_text_comes_back_unchanged_and_empty_records_are_marked(tmp_path, suffix):
    file = save(tmp_path / f"a.{suffix}", [*TRICKY, "", None, " \n"])
    reads = []

    assert texts(file) == [*TRICKY, None, None, None]
    list(read_documents(find_sources([str(file)], CorpusOptions()), CorpusOptions(), reads.append))
    assert sum(reads) == file.stat().st_size


@given(
    st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0\r")).filter(str.strip), max_size=6),
    st.sampled_from(FORMATS[:4]),
    st.integers(1, 40),
)
def test_any_text_survives_any_chunk_size(tmp_path_factory, values, suffix, chunk):
    file = save(tmp_path_factory.getbasetemp() / f"any.{suffix}", values)
    with patch.object(streams, "CHUNK", chunk):
        assert texts(file) == values


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_20_megabyte_record(tmp_path, suffix):
    values = ["before", "word\n" * 4_000_000, "after"]
    assert texts(save(tmp_path / f"a.{suffix}", values)) == values


@pytest.mark.parametrize(
    "name, content",
    [("a.txt", "a\n" + "b" * 999), ("a.jsonl", ["a", "b" * 999]), ("a.txt", "\n" + "b\n" * 999)],
)
def test_a_record_past_the_limit_is_refused(tmp_path, monkeypatch, name, content):
    monkeypatch.setattr(streams, "CHUNK", 10)
    monkeypatch.setattr(streams, "RECORD_LIMIT", 100)
    with pytest.raises(UserError, match=f"{name}:2 is longer than 100"):
        texts(write(tmp_path / name, content), split="paragraph")


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.txt", "one\ntwo\n"),
        ("a.jsonl", '{"text": "one"}\n\n{"text": "two", "score": NaN}\n'),
        ("a.csv", 'text,id\n"one\ntwo",1\n'),
    ],
)
def test_windows_files_read_like_clean_ones(tmp_path, name, content):
    clean, windows = texts(write(tmp_path / name, content)), content.replace("\n", "\r\n")

    assert "one" in clean[0]
    assert texts(write(tmp_path / name, windows.encode("utf-8-sig"))) == clean
    assert texts(write(tmp_path / name, windows.encode("utf-16")), encoding="utf-16") == clean


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b",\n{"text": "c"}\n', "a.jsonl:3 is not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": "cut', "a.jsonl:2 is not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}', "a.jsonl:2 has no field 'text', only 'body'"),
        ("a.jsonl", '{"text": ["a"]}', r"a.jsonl:1 has \['a'\] where text should be"),
        ("a.jsonl", r'{"text": "\ud83d"}', "a.jsonl:1 holds half of a surrogate"),
        ("a.csv", "My report\nid,text\n1,a", "only 'My report'.*remove any title"),
        ("a.jsonl", "7", "a.jsonl:1 is 7, not a record"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"}', "a.json:3 is not valid JSON"),
        ("a.json", '["a"]\n["b"]', "a.json:2 is not valid JSON"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c, d\n', "a.csv:4 .* 3 cells"),
        ("a.csv", 'id,text\n1,"never closed\n2,b\n', "a.csv:2 is not a valid row"),
        ("a.csv", "labels;body\n1;a\n", "no field 'text', only 'labels', 'body'"),
        ("a.csv", "text,text\na,b\n", "several columns"),
        ("a.txt", b"fine\ncaf\xe9\n", "a.txt:2 is not utf-8.*--encoding"),
        ("a.txt", "no mark".encode("utf-16-le"), "a.txt:1 holds a NUL.*--encoding"),
        ("a.parquet", "not a table", "Cannot read a.parquet"),
    ],
)
def test_a_broken_record_names_its_file_and_line(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        texts(write(tmp_path / name, content))


@pytest.mark.parametrize("suffix", ["jsonl.gz", "jsonl.bz2", "jsonl.xz", "jsonl.zst", "arrow", "parquet"])
def test_a_cut_file_is_never_read_short(tmp_path, suffix):
    file = save(tmp_path / f"a.{suffix}", TRICKY)
    file.write_bytes(file.read_bytes()[:-8])
    with pytest.raises(UserError, match=file.name):
        texts(file)


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst"])
def test_joined_archives_are_read_to_the_end(tmp_path, suffix):
    file = write(tmp_path / f"a.txt.{suffix}", "twice ")
    file.write_bytes(file.read_bytes() * 2)
    assert texts(file) == ["twice twice "]


def test_delimiters_and_quotes(tmp_path):
    assert texts(write(tmp_path / "a.csv", "id; text\n1; a, b\n;\n")) == ["a, b", None]
    assert texts(write(tmp_path / "a.csv", "sep=;\nID;TEXT\n  \n1; a\n")) == [" a"]
    assert texts(write(tmp_path / "a.csv", 'text\na, b\n"c, d"\n')) == ["a, b", "c, d"]
    raw = write(tmp_path / "a.tsv", 'id\ttext\n1\t"Hi" he said\n')
    assert texts(raw, quoting=False) == ['"Hi" he said']
    with pytest.raises(UserError, match="--no-quoting"):
        texts(raw)


def test_the_format_can_be_given(tmp_path):
    assert texts(write(tmp_path / "a.data", ["a"]), corpus_format="json") == ["a"]
    assert texts(write(tmp_path / "a.json", "[1]"), corpus_format="text") == ["[1]"]


def test_lines_and_paragraphs(tmp_path):
    content = "a\u2028a\nb\n \n\nc\n"
    file, record = write(tmp_path / "a.txt", content), write(tmp_path / "a.jsonl", [content])

    assert list(documents(file, split="paragraph")) == [("a.txt:1", "a\u2028a\nb"), ("a.txt:5", "c")]
    assert texts(file, split="line") == texts(record, split="line") == ["a\u2028a", "b", None, None, "c"]


def test_pairs_from_fields_and_from_parallel_files(tmp_path):
    rows = [{"translation": {"en": "a\rcat", "de": "Katze"}}, {"translation": None}]
    rows.append({"translation": {"en": "dog", "de": "Hund"}})
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    english, german = (
        write(tmp_path / "a.en", "a\rcat\n\ndog"),
        write(tmp_path / "a.de.gz", "Katze\r\n\r\nHund\r\n"),
    )

    def pairs(*files, **options):
        options = CorpusOptions(source_prefix="> ", **options)
        return list(pair_texts(find_sources(list(map(str, files)), options), options))

    expected = [("> a\rcat", "Katze"), ("> dog", "Hund")]
    assert pairs(english, german, parallel=True) == expected
    for file in (tmp_path / "a.parquet", write(tmp_path / "a.jsonl", rows)):
        assert pairs(file, source_field="translation.en", target_field="translation.de") == expected
    with pytest.raises(UserError, match="short.de ends before line 3 of a.en"):
        pairs(english, write(tmp_path / "short.de", "Katze\n"), parallel=True)
    with pytest.raises(UserError, match="then its target"):
        pairs(english, parallel=True)
    with pytest.raises(UserError, match="not a pair"):
        pairs(english)


def test_real_files(shared):
    folder = shared / "data/formats"
    with (folder / "graphrag_dulce.csv").open(encoding="utf-8-sig") as file:
        cells = [row["text"] for row in csv.DictReader(file)]
    lines = gzip.decompress((folder / "dolma_000.json.gz").read_bytes()).splitlines()
    lines += (folder / "dolma_cc_en_head-0091.jsonl").read_bytes().splitlines()

    assert texts(folder) == [
        (folder / "alice_bom_crlf.txt").read_text(encoding="utf-8-sig"),
        *(json.loads(line)["text"] for line in lines),
        *cells,
        *pq.read_table(folder / "graphrag_dulce_text_units.parquet")["text"].to_pylist(),
    ]
