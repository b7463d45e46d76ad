import pytest
from hypothesis import given
from hypothesis import strategies as st

from datastore.errors import UserError
from index.config import IndexOptions, SearchOptions, parse_bytes


@pytest.mark.parametrize(
    ("text", "size"),
    [("8G", 8e9), ("8gb", 8e9), ("1.5 M", 1.5e6), ("2GiB", 2**31), ("1KB", 1000), ("123", 123), ("1T", 1e12)],
)
def test_memory_sizes(text, size):
    assert parse_bytes(text) == size


@given(st.text())
def test_any_text_is_a_size_or_a_clear_error(text):
    try:
        assert parse_bytes(text) >= 0
    except UserError as error:
        assert "such as 8G" in str(error)


@pytest.mark.parametrize("name", ["", "..", "../other", "a/b", ".hidden", "a\n", "x" * 101])
def test_a_name_cannot_leave_the_indexes_folder(name):
    with pytest.raises(UserError, match="--name"):
        IndexOptions(store="store", name=name)
    with pytest.raises(UserError, match="--index"):
        SearchOptions(index=name)


@pytest.mark.parametrize("bad", [{"memory": "lots"}, {"metric": "cosine"}, {"workers": 0}, {"seed": -1}])
def test_bad_index_options(bad):
    with pytest.raises(UserError, match="Give"):
        IndexOptions(store="store", **bad)


@pytest.mark.parametrize(
    "bad", [{"k": 0}, {"k": 4097}, {"nprobe": -1}, {"metric": "cosine"}, {"index_memory": "-1G"}]
)
def test_bad_search_options(bad):
    with pytest.raises(UserError, match="Give"):
        SearchOptions(**bad)
