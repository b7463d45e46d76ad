import itertools
import json
import math
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datastore import BuildOptions, UserError, build_datastore
from index import BuildIndexOptions, EvalOptions, build_index, evaluate
from index.lm.overlap import RUN, overlapping
from tests.processes import Process, run_json, run_ranks
from tests.reference import load, neighbour_shares, text_rows
from tests.stores import read_store


def run(store, corpus, **options):
    return evaluate(EvalOptions(store=store, corpus=corpus, dtype="float32", **options))


def test_the_perplexities_of_the_peers(shared, tmp_path):
    peers = shared / "peers"
    expected = json.loads((peers / "expected.json").read_text())
    train, test = (peers / f"memory-decoder/windows_{name}.arrow" for name in ("train", "validation"))
    build_datastore(BuildOptions(corpus=train, model=expected["model"], out=tmp_path, dtype="float32"))

    result = run(tmp_path, test, exact=True, temperature=1, weight=0.25)

    assert result.tokens == expected["scored_tokens"]
    assert result.base_perplexity == pytest.approx(expected["base_ppl"], abs=0.002)
    assert result.knn_perplexity == pytest.approx(expected["exact_knn_ppl"], abs=0.002)


@pytest.mark.parametrize(
    ("family", "metric"), [("gpt2", "l2"), ("gemma2", "l2"), ("opt", "ip"), ("bloom", "l2")]
)
def test_the_plain_formula_matches_brute_force(world, tiny_model, tmp_path, family, metric):
    model, store, file = (
        tiny_model(family, bos=family != "gpt2"),
        tmp_path / "store",
        tmp_path / "tokens.parquet",
    )
    build_datastore(
        BuildOptions(corpus=iter(world.train[:9]), model=model, out=store, context=32, dtype="float32")
    )
    texts = [*world.texts[:2], "the cat sees", "a dog"]

    result = run(
        store, iter(texts), exact=True, metric=metric, k=20, temperature=3, weight=0.3, per_token=file
    )

    (queries, tokens, base), (keys, values) = text_rows(model, texts, 32, 16), read_store(store)
    rows, shares = neighbour_shares(queries, keys, 20, 3, metric)
    mixed = np.log(0.7 * np.exp(base) + 0.3 * (shares * (values[rows] == tokens[:, None])).sum(1))
    assert result.base_perplexity == pytest.approx(np.exp(-base.mean()), rel=1e-4)
    assert result.knn_perplexity == pytest.approx(np.exp(-mixed.mean()), rel=1e-4)
    table = pq.read_table(file).to_pydict()
    assert table["token_id"] == tokens.tolist()
    np.testing.assert_allclose(table["knn_log_prob"], mixed, atol=2e-3)
    scored = [
        "".join(t for t, d in zip(table["token"], table["document"], strict=True) if d == n) for n in range(4)
    ]
    assert all(text.endswith(part) for text, part in zip(texts, scored, strict=True))
    assert result.knn_bits_per_byte == pytest.approx(
        -mixed.sum() / math.log(2) / len("".join(scored)), rel=1e-4
    )
    assert result.base_word_perplexity == pytest.approx(
        np.exp(-base.sum() / len(" ".join(scored).split())), rel=1e-3
    )


def test_half_precision_moves_perplexity_little(world):
    full, half = (
        evaluate(EvalOptions(store=world.store, corpus=world.test, dtype=d)) for d in ("float32", "bfloat16")
    )

    assert half.base_perplexity == pytest.approx(full.base_perplexity, rel=0.01)


def test_no_weight_is_the_base_model(world):
    result = run(world.store, world.test, weight=0)

    assert result.knn_perplexity == result.base_perplexity


def test_any_number_of_ranks_gives_the_same_result(world):
    results = [
        run_ranks(ranks, "knn-lm", "eval", world.store, world.valid, "--k", "64", "--max-tokens", 3000)
        for ranks in (1, 3)
    ]

    for result in results:
        result.pop("tokens_per_second")
    assert results[0] == results[1]


@pytest.mark.parametrize("tokens", [40, 3000])
def test_ranks_that_split_the_keys_give_the_same_result(world, tokens):
    command = ["knn-lm", "eval", world.store, world.valid, "--exact", "--k", "64", "--max-tokens", tokens]

    alone, split = (run_ranks(ranks, *command, "--temperature", 2, "--weight", 0.3) for ranks in (1, 3))

    assert split["knn_perplexity"] == pytest.approx(alone["knn_perplexity"], rel=1e-5)


def test_the_text_output_shows_both_sides_and_the_settings(world):
    command = ["knn-lm", "eval", world.store, world.test, "--exact", "--temperature", "2", "--weight", "0.5"]
    result, text = run_json(*command), Process(*command).wait().stdout

    [figures] = [line.split()[1:] for line in text.splitlines() if line.startswith("Perplexity")]
    assert list(map(float, figures)) == pytest.approx(
        [result["base_perplexity"], result["knn_perplexity"]], rel=1e-4
    )
    assert "k 1024, mixing plain, temperature 2, weight 0.5, mode exact" in text


def test_other_weights_are_refused_naming_both(world, tiny_model):
    said = Process("knn-lm", "eval", world.store, world.test, "--model", tiny_model(seed=1)).error()

    assert world.model in said
    assert tiny_model(seed=1) in said


def test_stored_text_and_harmful_mixing_are_pointed_out(world, capsys):
    assert run(world.store, iter(world.train[:2])).overlap == 1
    assert "stands in the store" in capsys.readouterr().err
    assert run(world.store, iter(["0123456789 !? 9876543210"]), weight=0.9).overlap == 0
    assert "Retrieval hurts" in capsys.readouterr().err


PHRASES = [[0], [0, 0, 0], [1, 0, 1, 0, 1, 0, 1], [2**31 - 1]]


@given(*[st.lists(st.sampled_from(PHRASES), max_size=40).map(lambda parts: sum(parts, []))] * 2)
def test_overlap_is_that_of_a_plain_search(values, stored):
    own, other = ([list(group) for _, group in itertools.groupby(side)] for side in (values, stored))
    runs = {tuple(group[0] for group in other[start : start + RUN]) for start in range(len(other) - RUN + 1)}
    shared = [start for start in range(len(own)) if tuple(g[0] for g in own[start : start + RUN]) in runs]

    with mock.patch("index.lm.overlap._CHUNK", 9):
        found = overlapping(np.array(values, np.int32), np.array(stored, np.int32))

    assert found.tolist() == [
        any(0 <= place - start < RUN for start in shared) for place, group in enumerate(own) for _ in group
    ]


def test_five_rows_are_enough_for_the_three_commands(world, tmp_path):
    text = "the cat sees a small dog"
    assert build_datastore(BuildOptions(corpus=iter([text]), model=world.model, out=tmp_path)).rows == 5

    assert build_index(BuildIndexOptions(store=tmp_path)).tuning.source == "distances"

    result = run(tmp_path, iter([text]))
    assert result.knn_perplexity < result.base_perplexity / 10


def test_an_index_without_the_appended_rows_is_not_used(world, own_store):
    build_datastore(BuildOptions(corpus=world.test, out=own_store, append=True))

    with pytest.raises(UserError, match="lacks .* rows"):
        run(own_store, world.test)


def test_translation_retrieves_stored_targets(pairs_world):
    options = pairs_world.fields | {
        "exact": True,
        "k": 1,
        "temperature": 1,
        "weight": 0.99,
        "translate": True,
    }

    for beams in (1, 2):
        result = run(
            pairs_world.store,
            [p for p in pairs_world.pairs[:12] if len(p["de"]) < 2 * len(p["en"])],
            beams=beams,
            **options,
        )

        assert result.base_bleu < 1
        assert (result.knn_bleu, result.knn_chrf) == pytest.approx((100, 100))


def test_pairs_are_scored_as_transformers_scores_them(pairs_world):
    model, tokenizer = load(pairs_world.model)
    pairs = pairs_world.pairs[:9]
    batch = tokenizer(
        [p["en"] for p in pairs], text_target=[p["de"] for p in pairs], padding=True, return_tensors="pt"
    )
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100

    result = run(pairs_world.store, pairs)  # the store knows the fields

    assert result.base_perplexity == pytest.approx(model(**batch).loss.exp().item(), rel=1e-4)
