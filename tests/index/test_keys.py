import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from datastore.errors import UserError
from datastore.reader import open_table
from index import keys
from tests.stores import write_store

CPU = torch.device("cpu")


@given(st.integers(0, 10**9), st.integers(1, 10**10), st.integers(1, 50_000), st.integers(0, 9))
def test_a_sample_is_distinct_seeded_and_spread_over_the_range(start, rows, count, seed):
    sample = keys.sample_rows(start, start + rows, count, seed)

    assert len(set(sample.tolist())) == len(sample) == min(count, rows)
    assert start <= sample.min() and sample.max() < start + rows
    assert abs((sample < start + rows / 2).sum() - len(sample) / 2) <= 5
    assert np.array_equal(sample, keys.sample_rows(start, start + rows, count, seed))


def test_any_stretch_of_a_sample_covers_the_store_too():
    first = keys.sample_rows(0, 1_000_000, 50_000, seed=0)[:1000]
    assert np.histogram(first, bins=10, range=(0, 1_000_000))[0].min() > 60


@pytest.mark.parametrize(("start", "stop"), [(0, 100), (13, 14), (9, 71)])
def test_chunks_cross_shards_in_order(tmp_path, monkeypatch, start, stop):
    monkeypatch.setitem(keys.CHUNK_BYTES, "cpu", 17 * 2 * 4)
    stored = np.arange(400, dtype=np.float16).reshape(100, 4)
    table = open_table(write_store(tmp_path, stored, np.arange(100), shard_rows=10))

    chunks = list(keys.chunks(table, start, stop, CPU))

    assert np.array_equal(torch.cat(chunks), stored[start:stop])
    assert max(map(len, chunks)) <= 17


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_keys_that_are_not_finite_are_refused(tmp_path, bad):
    stored = np.float16([[65504, -65504], [bad, 0]])
    table = open_table(write_store(tmp_path, stored, [0, 1]))

    assert np.array_equal(next(keys.chunks(table, 0, 1, CPU)), stored[:1])
    with pytest.raises(UserError, match="not finite"):
        next(keys.chunks(table, 0, 2, CPU))
