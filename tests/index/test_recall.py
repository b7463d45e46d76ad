import faiss
import numpy as np
import pytest
import torch

from datastore.reader import open_table
from index import recall
from index.recall import Exam, set_effort
from tests.index.keysets import clustered, overlap
from tests.stores import write_store

CPU = torch.device("cpu")
KEYS = np.float32(clustered(20_000, 16, spread=12))


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return open_table(write_store(tmp_path_factory.mktemp("store"), KEYS, np.arange(len(KEYS)), 500))


def filled(factory, keys=KEYS):
    index = faiss.index_factory(keys.shape[1], factory)
    index.train(keys)
    index.add(keys)
    return index


@pytest.mark.parametrize("scanned_rows", [20_000, 5000])
def test_recall_is_what_new_queries_get(table, monkeypatch, scanned_rows):
    monkeypatch.setattr(recall, "SCANNED_ROWS", scanned_rows)
    exam, index = Exam(table, "l2", CPU, seed=0), filled("IVF400,Flat")
    queries = np.float32(clustered(500, 16, seed=1, spread=12))

    expected = overlap(index.search(queries, 1024)[1], queries, KEYS, nearest=32)

    assert expected < 0.9 and exam.recall(index) == pytest.approx(expected, abs=0.06)
    assert exam.recall(filled("Flat")) == 1


def test_a_query_s_own_and_neighbouring_rows_are_no_hits(tmp_path):
    passages = np.repeat(KEYS[:100], 50, axis=0) + np.random.default_rng(0).normal(0, 0.01, (5000, 16))
    exam = Exam(open_table(write_store(tmp_path, passages, np.arange(5000))), "l2", CPU, seed=0)

    # Each passage is a list, so one probe finds all of a query's passage and nothing else.
    quantizer = filled("Flat", KEYS[:100])
    index = faiss.IndexIVFFlat(quantizer, 16, 100)
    index.add(np.float32(passages))

    assert exam.recall(index) == 0


def test_the_effort_is_the_least_that_reaches_the_target(table):
    exam, index = Exam(table, "l2", CPU, seed=0), filled("IVF400,SQ8")
    index.quantizer.reset()  # random centroids need many probes
    index.quantizer.add(np.random.default_rng(0).normal(20, 3, (400, 16)))
    index.reset()
    index.add(KEYS)

    reached = set_effort(index, exam)

    assert reached == exam.recall(index) >= 0.95 and index.nprobe > recall.EFFORTS[0]
    index.nprobe = recall.EFFORTS[recall.EFFORTS.index(index.nprobe) - 1]
    assert exam.recall(index) < 0.95


def test_effort_that_gains_nothing_is_not_spent(table):
    index = faiss.index_factory(16, "IVF64,Flat")
    index.train(KEYS)
    index.add(KEYS[:10_000])

    assert set_effort(index, Exam(table, "l2", CPU, seed=0)) == pytest.approx(0.5, abs=0.03)
    assert index.nprobe < 16
