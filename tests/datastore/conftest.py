from types import SimpleNamespace

import numpy as np
import pytest

from tests.models import sentences
from tests.reference import assert_same_keys, text_rows, write_jsonl
from tests.stores import read_store


@pytest.fixture(scope="session")
def job(tiny_model, tmp_path_factory):
    """A build of uneven documents in a few dozen shards, and a check of a store against its right rows."""
    texts = [" ".join(sentences(count, seed=count)) for count in (90, 1, 40, 2, 3, 70, 11)]
    corpus = write_jsonl(tmp_path_factory.mktemp("job") / "corpus.jsonl", texts)
    keys, values, _ = text_rows(tiny_model(), texts, 32, 16)
    options = {"model": tiny_model(), "context": 32, "dtype": "float32", "shard_rows": 100}
    flags = [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", value)]

    def check(store):
        stored_keys, stored_values = read_store(store)
        np.testing.assert_array_equal(stored_values, values)
        assert_same_keys(stored_keys, keys)

    return SimpleNamespace(
        texts=texts,
        corpus=corpus,
        keys=keys,
        values=values,
        options=options | {"corpus": corpus},
        command=["build-datastore", corpus, *flags],
        check=check,
    )
