import functools
import json
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import openai
import pytest
import torch
import transformers

import index
from datastore.reader import Store
from tests.index.service.running import TOKEN, wait_for
from tests.models import EOS, LIMIT, sentences

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the client calls /v1/completions
ENDLESS = {str(EOS): -100}


@functools.cache
def load(store):
    """The model as transformers loads it, apart from the service's loading and batching."""
    name = Store(store).settings.model
    kind = transformers.AutoModelForSeq2SeqLM if store.name == "bart" else transformers.AutoModelForCausalLM
    return kind.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)


def generated(store, prompt, count, **mixing):
    model, tokenizer = load(store)
    ids = torch.tensor([tokenizer(prompt).input_ids if isinstance(prompt, str) else prompt])
    with index.KnnLM(model, store, index.MixOptions(**mixing)):
        out = model.generate(ids, max_new_tokens=count, do_sample=False, forced_eos_token_id=None)
    return tokenizer.decode(out[0, 1 if store.name == "bart" else ids.shape[1] :], skip_special_tokens=True)


@pytest.mark.parametrize("name", ["gpt2", "chat", "bloom", "bart"])
def test_concurrent_greedy_completions_equal_generate(server, stores, name):
    requests = [(prompt, 5 + 7 * (n % 5)) for n, prompt in enumerate(sentences(12, seed=7))]
    passes, tokens = (server.metric(f"knn_batch_size_{part}") for part in ("count", "sum"))

    with ThreadPoolExecutor(12) as pool:
        texts = list(pool.map(lambda r: server.text(model=name, prompt=r[0], max_tokens=r[1]), requests))
    together = server.post("completions", model=name, prompt=[p for p, _ in requests[::5]], n=2, max_tokens=5)

    assert texts == [generated(stores / name, *request) for request in requests]
    assert [choice["text"] for choice in together["choices"]] == [texts[n] for n in (0, 0, 5, 5, 10, 10)]
    assert server.metric("knn_batch_size_count") - passes < server.metric("knn_batch_size_sum") - tokens


def test_requests_in_one_batch_keep_their_own_store_and_mixing(server, stores):
    cases = [
        ("gpt2", {"k": 4, "temperature": 2.0, "weight": 0.9}),
        ("gpt2", {"k": 64, "temperature": 30.0, "weight": 0.4}),
        ("gpt2", {"weight": 0.0}),
        ("markup", {"weight": 1.0}),
    ]

    def ask(case):
        fields = {name if name == "k" else f"knn_{name}": value for name, value in case[1].items()}
        return server.text(model=case[0], prompt="the cat", max_tokens=40, **fields)

    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(ask, cases))

    assert texts == [generated(stores / name, "the cat", 40, **mixing) for name, mixing in cases]
    assert len(set(texts)) == len(cases)


def test_a_stream_joins_to_the_whole_answer(server):
    request = {"model": "gpt2", "prompt": "a dög", "max_tokens": 30, "logprobs": 2, "echo": True}
    request |= {"temperature": 1, "seed": 1, "logit_bias": ENDLESS}
    whole = server.openai.completions.create(**request)
    *chunks, last = server.openai.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )

    [choice], parts = whole.choices, [chunk.choices[0] for chunk in chunks]
    assert len(parts) > 5 and choice.text.startswith("a dög")
    assert "".join(part.text for part in parts) == choice.text == "".join(choice.logprobs.tokens)
    assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
    assert [at for part in parts for at in part.logprobs.text_offset] == choice.logprobs.text_offset
    assert last.usage == whole.usage and whole.usage.completion_tokens == 30
    assert whole.usage.total_tokens == len(choice.logprobs.tokens)


def test_echo_gives_what_the_evaluation_harness_reads(server, stores):
    model, tokenizer = load(stores / "chat")
    prompts = tokenizer(sentences(3, seed=3)).input_ids
    answer = server.openai.completions.create(
        model="chat", prompt=prompts, max_tokens=1, logprobs=1, echo=True
    )

    for prompt, choice in zip(prompts, answer.choices, strict=True):
        with index.KnnLM(model, stores / "chat"):
            expected = model(torch.tensor([prompt])).logits[0]
        first, *given, made = choice.logprobs.token_logprobs
        assert first is None and made == pytest.approx(float(expected[-1].max()), abs=1e-3)
        assert given == pytest.approx(expected[range(len(given)), prompt[1:]].tolist(), abs=1e-3)
        best = [max(top.values()) for top in choice.logprobs.top_logprobs[1:-1]]
        is_greedy = [token == top for token, top in zip(given, best, strict=True)]
        assert is_greedy == (expected[:-1].argmax(1) == torch.tensor(prompt[1:])).tolist()


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_is_cut_even_across_tokens(server, stream):
    request = {"model": "gpt2", "prompt": "the bird", "max_tokens": 20, "extra_body": {"knn_weight": 1}}
    full = server.openai.completions.create(**request, logprobs=0).choices[0]
    seam = full.logprobs.text_offset[4]
    stop = full.text[seam - 1 : seam + 2]

    answer = server.openai.completions.create(**request, stop=["never said", stop], stream=stream)

    parts = [chunk.choices[0] for chunk in answer] if stream else answer.choices
    assert "".join(part.text for part in parts) == full.text.partition(stop)[0]
    assert parts[-1].finish_reason == "stop"


def test_the_end_token_stops_a_completion(server):
    answer = server.post("completions", model="gpt2", prompt="a", logit_bias={EOS: 100})
    assert [answer["choices"][0][key] for key in ("text", "finish_reason")] == ["", "stop"]
    assert answer["usage"]["completion_tokens"] == 1


def test_a_seed_repeats_a_sample(server):
    def samples(seed):
        answer = server.post(
            "completions", model="gpt2", prompt="the", temperature=1, top_p=0.9, n=3, seed=seed
        )
        return [choice["text"] for choice in answer["choices"]]

    assert samples(5) == samples(5)
    assert len({*samples(5), *samples(6), *samples(None)}) == 9


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty"])
def test_penalties_lower_tokens_that_were_used(server, stores, penalty):
    model, _ = load(stores / "gpt2")
    ids = [50, 60]
    for _ in range(30):
        used = torch.tensor(ids[2:], dtype=torch.long).bincount(minlength=model.config.vocab_size)
        used = used.clamp(max=1) if penalty == "presence_penalty" else used
        ids.append(int((model(torch.tensor([ids])).logits[0, -1] - 0.4 * used).argmax()))
    request = {"model": "gpt2", "prompt": ids[:2], "max_tokens": 30, "knn_weight": 0}

    text = server.text(**request, **{penalty: 0.4})

    assert (
        text == load(stores / "gpt2")[1].decode(ids[2:], skip_special_tokens=True) != server.text(**request)
    )


def test_copied_text_cites_its_document(server, documents):
    prompt = " ".join(documents[3].split()[:8])
    request = {"model": "gpt2", "prompt": prompt, "max_tokens": 6}
    [copied] = server.post("completions", **request, k=1, knn_weight=0.9)["choices"]
    [own] = server.post("completions", **request, knn_weight=1e-9)["choices"]

    assert documents[3].startswith(prompt + copied["text"])
    [citation] = copied["citations"]
    assert (citation["document"], citation["start"], citation["end"]) == (
        "gpt2.jsonl:4",
        0,
        len(copied["text"]),
    )
    assert own["citations"] == []


def test_chat_uses_the_template(server, stores):
    messages = [{"role": "user", "content": [{"type": "text", "text": "the cat"}]}]
    request = {"model": "chat", "messages": messages, "max_completion_tokens": 9}
    whole = server.openai.chat.completions.create(**request, logprobs=True, top_logprobs=2).choices[0]
    deltas = [
        chunk.choices[0].delta for chunk in server.openai.chat.completions.create(**request, stream=True)
    ]

    prompt = load(stores / "chat")[1]("user: the cat\nassistant:", add_special_tokens=False).input_ids
    assert whole.message.content == generated(stores / "chat", prompt, 9)
    assert "".join(delta.content for delta in deltas) == whole.message.content
    assert deltas[0].role == "assistant"
    assert [entry.logprob for entry in whole.logprobs.content] == [
        max(rival.logprob for rival in entry.top_logprobs) for entry in whole.logprobs.content
    ]


def test_the_client_understands_errors(server):
    with pytest.raises(openai.NotFoundError, match="gpt2") as missing:
        server.openai.completions.create(model="../gpt2", prompt="a")
    with pytest.raises(openai.BadRequestError, match="room for") as long:
        server.openai.completions.create(model="gpt2", prompt="a", max_tokens=LIMIT, stream=True)
    for model, role, cause in [("gpt2", "user", "no chat template"), ("chat", "robot", "No robots")]:
        with pytest.raises(openai.BadRequestError, match=cause):
            server.openai.chat.completions.create(model=model, messages=[{"role": role, "content": "a"}])

    assert (missing.value.code, long.value.code) == ("model_not_found", "context_length_exceeded")
    assert {"gpt2", "chat", "bart"} <= {model.id for model in server.openai.models.list()}


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_its_generation(server, send_unanswered, stream):
    before = server.metric("knn_generated_tokens_total")
    with send_unanswered(stream=stream):
        wait_for(lambda: server.metric("knn_generating"))
    wait_for(lambda: not (server.metric("knn_generating") or server.metric("knn_requests_held")))

    assert 0 < server.metric("knn_generated_tokens_total") - before < 256 * 100 / 2


def test_a_full_queue_answers_429_until_there_is_room(server, send_unanswered):
    connections = [send_unanswered() for _ in range(20)]
    wait_for(lambda: server.metric("knn_requests_held") == 20)

    refused = server.http.post("/v1/score", json={"model": "gpt2", "text": "a cat"})
    for connection in connections:
        connection.close()
    wait_for(lambda: not server.metric("knn_requests_held"))

    assert (refused.status_code, refused.json()["error"]["code"]) == (429, "queue_full")
    assert refused.headers["retry-after"]
    assert server.post("score", model="gpt2", text="a cat")["tokens"]


@pytest.fixture
def send_unanswered(server):
    """Send a request for 256 choices of 100 tokens, and return its connection without reading."""

    def send(**more):
        body = {"model": "gpt2", "prompt": "a", "n": 256, "max_tokens": 100, "logit_bias": ENDLESS} | more
        connection = HTTPConnection(server.url.removeprefix("http://"))
        headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"}
        connection.request("POST", "/v1/completions", json.dumps(body), headers)
        return connection.sock

    return send
