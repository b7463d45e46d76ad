import os
import signal

import numpy as np
import pyarrow as pa
import pytest

from datastore import UserError
from index import TargetsOptions, write_targets
from tests.processes import Process, run_ranks, wait_until
from tests.reference import neighbour_shares
from tests.stores import read_store, write_store


def read(file):
    return pa.ipc.open_stream(file.read_bytes()).read_all()


def random_store(folder, rows):
    rng = np.random.default_rng(0)
    return write_store(
        folder, rng.normal(size=(rows, 8)), rng.choice([0, 7, 9, 40_000, 150_000, *range(99)], rows)
    )


@pytest.mark.parametrize(("rows", "k"), [(1500, 30), (6, 1024)])
def test_exact_targets_equal_brute_force(tmp_path, rows, k):
    store = random_store(tmp_path / "store", rows)

    write_targets(TargetsOptions(store=store, out=tmp_path / "out", exact=True, k=k, temperature=2))

    keys, values = read_store(store)
    neighbours, shares = neighbour_shares(keys, keys, min(k, rows - 1), 2, skip_own=True)
    table = read(tmp_path / "out").to_pylist()
    assert [row["label"] for row in table] == values.tolist()
    for row, tokens, weights in zip(table, values[neighbours], shares, strict=True):
        expected = {token: weights[tokens == token].sum() for token in set(tokens.tolist())}
        found = dict.fromkeys(expected, 0) | dict(zip(row["token_id"], row["prob"], strict=True))
        assert found == pytest.approx(expected, rel=2e-3, abs=1e-7)
        assert row["prob"] == sorted(row["prob"], reverse=True)
        assert row["id_cnt"] == len(set(row["token_id"]))


def test_a_row_is_excluded_by_id_and_its_twin_is_not(tmp_path):
    store = write_store(tmp_path / "store", [[1, 0], [1, 0], [9, 9]], [5, 6, 7])

    write_targets(TargetsOptions(store=store, out=tmp_path / "out", exact=True, k=1))

    assert read(tmp_path / "out")["token_id"].to_pylist()[:2] == [[6], [5]]


def test_the_format_is_that_of_the_peer(shared, world, tmp_path):
    result = write_targets(TargetsOptions(store=world.store, out=tmp_path / "out", k=4))

    assert read(tmp_path / "out").schema.equals(
        read(shared / "peers/memory-decoder/knn_gpt2_train_768.arrow").schema
    )
    assert result.temperature == world.index.tuning.temperature
    assert result.rows == len(read(tmp_path / "out"))


def test_a_killed_export_resumes_on_more_ranks(tmp_path):
    store, out = random_store(tmp_path / "store", 30_000), tmp_path / "out"
    command = ["knn-lm", "targets", store, "--exact", "--k", "4", "--out", out]
    first = Process(*command)
    wait_until(lambda: any(tmp_path.glob("out.parts/*.arrow")), first)
    os.kill(first.pid, signal.SIGKILL)
    first.wait()

    assert "another store, index or options" in Process(*command, "--k", "5").error()
    assert 0 < run_ranks(2, *command)["new_rows"] < 30_000

    write_targets(TargetsOptions(store=store, out=tmp_path / "whole", exact=True, k=4))
    assert read(out).equals(read(tmp_path / "whole"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "store", "whole"]
    assert run_ranks(1, *command)["new_rows"] == 0


def test_another_file_is_not_overwritten(world, tmp_path):
    (tmp_path / "out").write_text("mine")

    with pytest.raises(UserError, match="exists"):
        write_targets(TargetsOptions(store=world.store, out=tmp_path / "out"))

    assert (tmp_path / "out").read_text() == "mine"
