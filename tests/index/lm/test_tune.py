import itertools
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from datastore import BuildOptions, Store, UserError, build_datastore
from datastore.text import StoredText
from index import BuildIndexOptions, EvalOptions, Searcher, TuneOptions, build_index, evaluate, tune
from index.lm.calibrate import Excerpt, collect, invented_excerpts, own_excerpts
from index.lm.evidence import HISTORY, SUFFIX, Evidence, Retriever
from index.lm.gate import Gate
from index.lm.mix import Plain
from index.lm.rarity import Rarity
from index.lm.scoring import Scorer
from index.lm.tuning import load_tuning
from index.search import Neighbours
from tests.processes import run_json
from tests.reference import load


def run(store, corpus, **options):
    return evaluate(EvalOptions(store=store, corpus=corpus, dtype="float32", **options))


def test_the_three_commands_beat_every_plain_setting(world):
    tuned = run(world.store, world.test)
    plain = [run(world.store, world.test, temperature=t, weight=w) for t in (0.3, 1, 3) for w in (0.25, 0.8)]

    assert (tuned.settings["mixing"], tuned.settings["tuned_on"]) == ("gate", "own text")
    assert tuned.knn_perplexity < min(result.knn_perplexity for result in plain) < tuned.base_perplexity


def test_the_fitted_formula_is_better_than_its_neighbours(world, own_store):
    fitted = tune(TuneOptions(store=own_store, corpus=world.valid, dtype="float32"))

    def perplexity(temperature=fitted.temperature, weight=fitted.weight):
        return run(own_store, world.valid, temperature=temperature, weight=weight).knn_perplexity

    others = [
        perplexity(fitted.temperature * 3),
        perplexity(fitted.temperature / 3),
        perplexity(weight=fitted.weight / 2),
    ]
    assert perplexity() < min(others)


def test_the_temperature_follows_the_scale_of_the_keys(world, tmp_path):
    model, _ = load(world.model)
    block = model.transformer.h[-1]
    block.ln_2.weight.data *= 10
    block.mlp.c_fc.weight.data /= 10  # so that it predicts as before
    model.save_pretrained(folder := shutil.copytree(world.model, tmp_path / "model"))
    store = tmp_path / "store"
    build_datastore(
        BuildOptions(corpus=iter(world.train), model=folder, out=store, context=32, dtype="float32")
    )

    scaled = build_index(BuildIndexOptions(store=store, dtype="float32"))

    assert scaled.tuning.temperature == pytest.approx(100 * world.index.tuning.temperature, rel=0.45)
    assert run(store, world.test).knn_perplexity == pytest.approx(
        run(world.store, world.test).knn_perplexity, rel=0.1
    )


def test_a_query_from_the_store_never_finds_its_own_document(world):
    store, (model, tokenizer) = Store(world.store), load(world.model)
    document_of = np.repeat(
        range(len(world.train)), [len(ids) - 1 for ids in tokenizer(world.train).input_ids]
    )
    scorer, retriever = Scorer(model, store.settings), Retriever(Searcher(store))
    stored = store.values.tobytes()
    excerpts = [e for e in own_excerpts(StoredText(store)) if stored.count(e.span.values.tobytes()) == 1][:6]

    for excerpt in excerpts:
        first = stored.index(excerpt.span.values.tobytes()) // 4
        own = document_of[first : first + len(excerpt.span.positions)]
        # Batches reorder the rows, so the first and the last are run alone.
        for row in (0, len(own) - 1):
            alone = Excerpt(excerpt.span.select(slice(row, row + 1)), excerpt.hidden[row : row + 1])
            found = collect([alone], scorer, retriever).evidence.neighbours.ids[0]
            assert found.min() >= 0
            assert own[row] not in document_of[found]
    assert len(excerpts) == 6


def test_a_tuning_is_saved_used_and_never_applied_to_its_own_text(world, own_store, tmp_path):
    tuning = run_json("knn-lm", "tune", own_store, world.valid, "--plot", tmp_path / "surface.png")

    assert tuning["gate_perplexity"] < tuning["plain_perplexity"] < tuning["base_perplexity"]
    assert (tmp_path / "surface.png").read_bytes().startswith(b"\x89PNG")
    assert run(own_store, world.test).settings["tuned_on"] == "corpus"
    assert run(own_store, world.test, weight=0.5).settings["temperature"] == tuning["temperature"]
    assert run(own_store, world.valid).settings["tuned_on"] == "own text"


def test_a_tuning_is_dropped_with_its_index(world, own_store):
    tune(TuneOptions(store=own_store, corpus=world.valid))
    build_datastore(BuildOptions(corpus=iter(world.texts), out=own_store, append=True))

    build_index(BuildIndexOptions(store=own_store, tune=False))

    assert load_tuning(Searcher(own_store)) is None
    assert build_index(BuildIndexOptions(store=own_store)).tuning.source == "own text"
    assert len(list(own_store.glob("indexes/default/tuning-*.json"))) == 1


def test_without_the_model_the_index_is_still_built(world, own_store):
    shutil.rmtree(own_store / "indexes")
    settings = own_store / "store.json"
    settings.write_text(settings.read_text().replace(world.model, "/gone/with/the/model"))

    assert build_index(BuildIndexOptions(store=own_store)).tuning.source == "distances"
    assert run(own_store, world.test, model=world.model).settings["tuned_on"] == "own text"


def test_pairs_are_tuned_too(pairs_world):
    tuning = pairs_world.index.tuning

    assert tuning.source == "own text"
    assert tuning.plain_perplexity < tuning.base_perplexity


def test_a_later_token_changes_no_earlier_prediction(world, tmp_path):
    start = world.texts[0][:300].rpartition(" ")[0]
    for name, ending in (("a", " cat sees a dog"), ("b", " north south winter morning stone")):
        run(world.store, iter([start + ending]), per_token=tmp_path / name)

    one, other = (pq.read_table(tmp_path / name) for name in "ab")
    shared = len(load(world.model)[1](start).input_ids) - 1
    assert one["token_id"][shared] != other["token_id"][shared]
    np.testing.assert_allclose(one["knn_log_prob"][:shared], other["knn_log_prob"][:shared], atol=1e-3)
    assert one["weight"][shared].as_py() == pytest.approx(other["weight"][shared].as_py(), abs=1e-3)


@pytest.fixture(scope="module")
def gate(world):
    return load_tuning(Searcher(world.store)).gate


@given(st.integers(0, 999), st.integers(1, 40), st.floats(1e-3, 1e4), st.floats(0, 1))
def test_any_mixture_sums_to_one(gate, seed, k, scale, weight):
    torch.manual_seed(seed)
    log_probs, values = (5 * torch.randn(6, 11)).log_softmax(1), torch.randint(11, (6, k))
    missing = torch.arange(k) >= torch.tensor([0, 1, k // 2, k, k, k])[:, None]
    distances = (scale * torch.rand(6, k)).sort().values.masked_fill(missing, torch.inf)
    found = Neighbours(distances, torch.arange(k).masked_fill(missing, -1), values.masked_fill(missing, 0))
    matches = torch.randint(SUFFIX, (6, k), dtype=torch.uint8)
    rarity = Rarity(torch.tensor([0, 1, 3, 9, 40, 200, 900, 4000, 9000, 30000, 500000]))
    seen = rarity.masses(log_probs), rarity.familiarity(torch.randint(-1, 11, (6, HISTORY))), rarity.bands
    evidence = Evidence(found, matches, log_probs.gather(1, found.values), log_probs.amax(1), *seen)

    for mixer in (Plain(1.0, weight), gate):
        mixture = mixer(evidence)
        whole = mixture.of_vocabulary(log_probs)
        torch.testing.assert_close(whole.exp().sum(1), torch.ones(6))
        torch.testing.assert_close(whole[0], log_probs[0])
        torch.testing.assert_close(mixture.of_tokens(log_probs[:, 3], torch.full((6,), 3)), whole[:, 3])


def test_shared_suffixes_are_counted_as_by_hand(world):
    searcher = Searcher(world.store)
    values, rows = searcher.table.values.tolist(), np.arange(20, 4000, 97)
    history = [values[row - SUFFIX : row][::-1] for row in rows]

    evidence = Retriever(searcher).evidence(
        torch.from_numpy(searcher.table.take(rows)), torch.zeros(len(rows), 400), torch.tensor(history), k=30
    )

    def count(row, tokens):
        return next((n for n in range(SUFFIX) if row - n < 1 or values[row - 1 - n] != tokens[n]), SUFFIX)

    ids = evidence.neighbours.ids.tolist()
    assert evidence.matches.tolist() == [
        [count(row, h) for row in found] for found, h in zip(ids, history, strict=True)
    ]


def test_copies_in_the_store_do_not_mislead_the_tuning(world, tmp_path):
    twice = iter(world.train + world.train[:35])
    build_datastore(BuildOptions(corpus=twice, model=world.model, out=tmp_path, context=32, dtype="float32"))

    build_index(BuildIndexOptions(store=tmp_path, dtype="float32"))

    assert run(tmp_path, world.test).knn_perplexity < 1.5 * run(world.store, world.test).knn_perplexity


def test_excerpts_come_from_many_small_corpora_and_never_overlap(world, tmp_path, monkeypatch):
    monkeypatch.setattr("index.lm.calibrate.FEWEST_OWN_TOKENS", 32)
    for number, text in enumerate(world.train[:7]):
        options = {"append": True} if number else {"model": world.model, "context": 32}
        build_datastore(BuildOptions(corpus=iter([text]), out=tmp_path, **options))
    assert own_excerpts(StoredText(Store(tmp_path)))

    monkeypatch.setattr("index.lm.calibrate.FEWEST_OWN_TOKENS", 9999)
    assert (
        sum(len(span.positions) for span, _ in own_excerpts(StoredText(Store(tmp_path))))
        <= Store(tmp_path).rows
    )


def test_a_tiny_corpus_or_another_metric_leaves_the_tuning_alone(world, own_store):
    with pytest.raises(UserError, match="too few to tune on"):
        tune(TuneOptions(store=own_store, corpus=iter(["the cat sees a dog"])))
    with torch.inference_mode():
        tune(TuneOptions(store=own_store, exact=True, metric="ip", k=16))

    assert load_tuning(Searcher(own_store)).tuning == world.index.tuning


def test_a_config_whose_bos_is_outside_the_vocabulary(world):
    model, _ = load(world.model)
    model.generation_config.bos_token_id = 50256

    assert invented_excerpts(Scorer(model, Store(world.store).settings)) == []


@pytest.mark.parametrize(("nearest", "shared", "trusted"), [(4, 8, True), (9, 8, False), (4, 2, False)])
def test_a_quoted_row_gets_half_the_probability_from_a_gate_that_stays_out(nearest, shared, trusted):
    gate, ranks = Gate().requires_grad_(False), torch.arange(16)[None]
    gate.output.weight.zero_()
    gate.output.bias.fill_(-30)
    log_probs, rarity = torch.full((1, 50), 1 / 50).log(), Rarity(torch.ones(50))
    found = Neighbours(torch.where(ranks > 0, 10.0, nearest), ranks, ranks + 3)
    model_view = log_probs[:, :16], log_probs[:, 0], rarity.masses(log_probs), torch.zeros(1, 3)
    evidence = Evidence(found, ((ranks == 0) * shared).byte(), *model_view, rarity.bands)

    mixed = gate(evidence).of_vocabulary(log_probs).exp()[0]

    assert float(mixed.sum()) == pytest.approx(1, abs=1e-5)
    assert float(mixed[3]) == pytest.approx(0.51 if trusted else 0.02, abs=1e-4)


def test_a_batch_that_runs_out_of_memory_gives_its_examples_once(world):
    store, calls = Store(world.store), itertools.count()

    class Cramped(Retriever):
        def evidence(self, *arguments, **options):
            if next(calls) == 1:
                raise torch.OutOfMemoryError
            return super().evidence(*arguments, **options)

    excerpts = [Excerpt(StoredText(store).span(row, 40)[1]) for row in (100, 900, 1700)]

    examples = collect(excerpts, Scorer(load(world.model)[0], store.settings), Cramped(Searcher(store)))

    assert examples.excerpts.bincount().tolist() == [len(excerpt.span.positions) for excerpt in excerpts]
