import json

import numpy as np
import pyarrow.parquet as pq
import pytest

import index
from tests.models import sentences
from tests.stores import read_store

LONG = " ".join(sentences(130, seed=1234)) + " Ünïcödé 🙂"
PAIR = {"source": "the cat sees", "text": "a small bird follows."}


@pytest.mark.parametrize(
    ("name", "body", "mixing"),
    [
        ("gpt2", {"text": LONG}, {}),
        ("gpt2", {"text": LONG}, {"k": 8, "temperature": 3.0, "weight": 0.6}),
        ("chat", {"text": LONG}, {}),
        ("bart", PAIR, {}),
        ("t5", PAIR, {}),
    ],
)
def test_scores_equal_eval(server, stores, tmp_path, name, body, mixing):
    corpus, table = tmp_path / "one.jsonl", tmp_path / "tokens.parquet"
    corpus.write_text(json.dumps(body))
    fields = {"source_field": "source", "target_field": "text"} if "source" in body else {}
    options = index.EvalOptions(
        store=stores / name, corpus=corpus, per_token=table, dtype="float32", **fields, **mixing
    )
    expected, rows = index.evaluate(options), pq.read_table(table).to_pydict()

    answer = server.post(
        "score", model=name, **body, **{k if k == "k" else f"knn_{k}": v for k, v in mixing.items()}
    )

    scored = [token for token in answer["tokens"] if token["base_log_prob"] is not None]
    for column in ("token_id", "base_log_prob", "knn_log_prob", "weight"):
        assert [token[column] for token in scored] == pytest.approx(rows[column], abs=1e-3)
    assert answer["knn_perplexity"] == pytest.approx(expected.knn_perplexity, rel=1e-4)
    assert answer["base_perplexity"] == pytest.approx(expected.base_perplexity, rel=1e-4)
    assert (
        "".join(t["token"] for t in answer["tokens"]).removeprefix("<s>").removesuffix("</s>") == body["text"]
    )


def test_neighbours_are_the_nearest_rows_with_their_passages(server, stores, documents):
    words = documents[2].split()
    text = " ".join(words[:40])  # longer than the store's context

    found = server.post("neighbors", model="gpt2", text=text, k=5)["neighbors"]

    keys, values = read_store(stores / "gpt2")
    distances = np.square(keys.astype(np.float32) - keys[found[0]["row"]]).sum(1)
    assert [one["distance"] for one in found] == pytest.approx(np.sort(distances)[:5], abs=0.02)
    assert [one["token_id"] for one in found] == [values[one["row"]] for one in found]
    assert found[0]["document"] == "gpt2.jsonl:3" and text.endswith(found[0]["before"])
    for one in found:
        number = int(one["document"].partition(":")[2])
        assert one["before"] + one["token"] + one["after"] in documents[number - 1]


@pytest.mark.parametrize(
    ("name", "body"), [("gpt2", {"text": LONG}), ("chat", {"text": "a cat sees"}), ("bart", PAIR)]
)
def test_candidates_explain_a_scored_token(server, name, body):
    *earlier, last = server.post("score", model=name, **body)["tokens"]
    body = body | {"text": [token["token_id"] for token in earlier], "next_token": last["token_id"]}

    answer = server.post("neighbors", model=name, **body, limit=4096, order="share")

    [candidate] = [one for one in answer["candidates"] if one["token_id"] == last["token_id"]]
    assert np.log([candidate["base"], candidate["knn"]]) == pytest.approx(
        [last["base_log_prob"], last["knn_log_prob"]], abs=1e-3
    )
    shares = [one["share"] for one in answer["neighbors"]]
    assert shares == sorted(shares, reverse=True) and sum(shares) == pytest.approx(1, abs=1e-3)
    for one in answer["candidates"]:
        backing = sum(other["share"] for other in answer["neighbors"] if other["token_id"] == one["token_id"])
        assert one["retrieved"] == pytest.approx(backing, abs=1e-4)


def test_an_encoder_decoder_is_searched_at_the_end_of_an_open_target(server):
    source, target = sentences(30, 1)[4], sentences(30, 2)[4]
    [nearest] = server.post("neighbors", model="bart", source=source, text="", k=1)["neighbors"]
    assert nearest["document"] == "bart.jsonl:5" and target.startswith(nearest["token"])


def test_a_model_with_no_limit_takes_prompts_up_to_the_context_of_its_store(server):
    error = server.post("completions", 400, model="t5", prompt="the cat " * 1000)["error"]
    assert error["code"] == "context_length_exceeded"


def test_an_impossible_token_is_still_json(server):
    answer = server.post("score", model="markup", text="the ancient", knn_weight=1)
    assert (answer["tokens"][-1]["knn_log_prob"], answer["knn_perplexity"]) == (-9999, None)


def test_rows_without_text_are_served_without_passages(server):
    [bare], [full] = (
        server.post("neighbors", model=name, text="the", k=1)["neighbors"] for name in ("textless", "markup")
    )
    [choice] = server.post("completions", model="textless", prompt="the", k=1, knn_weight=1, max_tokens=1)[
        "choices"
    ]

    assert bare == full | {"document": None, "before": None, "after": None} != full
    assert (choice["text"], choice["citations"]) == (" cat", [])
