import random
import shutil
from types import SimpleNamespace

import pytest

from datastore import BuildOptions, build_datastore
from index import BuildIndexOptions, build_index
from tests.models import sentences
from tests.reference import write_jsonl


def documents(count, seed):
    """Text that repeats itself as real text does: stock sentences, among new ones."""
    rng, stock = random.Random(seed), sentences(60, seed=99)
    return [" ".join(rng.sample(stock, 6) + sentences(3, seed=1000 * seed + n)) for n in range(count)]


@pytest.fixture(scope="session")
def world(tiny_model, tmp_path_factory):
    """An indexed and tuned store, with held-out text like its own."""
    root, model, train, test = tmp_path_factory.mktemp("lm"), tiny_model(), documents(70, 1), documents(6, 2)
    build_datastore(
        BuildOptions(corpus=iter(train), model=model, out=root / "store", context=32, dtype="float32")
    )
    return SimpleNamespace(
        store=root / "store",
        index=build_index(BuildIndexOptions(store=root / "store", dtype="float32")),
        model=model,
        train=train,
        texts=test,
        test=write_jsonl(root / "test.jsonl", test),
        valid=write_jsonl(root / "valid.jsonl", documents(30, 3)),
    )


@pytest.fixture
def own_store(world, tmp_path):
    return shutil.copytree(world.store, tmp_path / "store")


@pytest.fixture(scope="session")
def pairs_world(tiny_model, tmp_path_factory):
    """The same for an encoder-decoder."""
    root, model = tmp_path_factory.mktemp("pairs"), tiny_model("t5")
    pairs = [{"en": en, "de": de} for en, de in zip(sentences(420), sentences(420, seed=1), strict=True)]
    fields = {"source_field": "en", "target_field": "de"}
    build_datastore(BuildOptions(corpus=pairs, model=model, out=root / "store", dtype="float32", **fields))
    index = build_index(BuildIndexOptions(store=root / "store", dtype="float32"))
    return SimpleNamespace(store=root / "store", index=index, model=model, pairs=pairs, fields=fields)
