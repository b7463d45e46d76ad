import json
import socket
import sys

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.responses import Response
from starlette.testclient import TestClient

import index
from datastore.errors import UserError
from index.service.guard import Guard
from tests.index.service.running import wait_for


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1", "Origin": "http://[::1]:1"}, 200),
        ({"Host": "knn.example", "Origin": "https://knn.example"}, 200),
        ({"Host": "rebound.example"}, 403),
        ({"Host": "localhost.rebound.example"}, 403),
        ({"Host": "[broken"}, 403),
        ({"Origin": "http://elsewhere.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Authorization": "Bearer wrong"}, 401),
        ({"Authorization": b"Bearer \xff"}, 401),
        ({"Authorization": ""}, 401),
    ],
)
def test_host_origin_and_token(server, headers, status):
    response = server.http.get("/v1/models", headers=headers)
    assert response.status_code == status
    assert ("error" in response.json()) == (status != 200)


def test_only_the_page_and_health_need_no_token(server):
    paths = ["/", "/page/main.js", "/health", "/metrics", "/openapi.json", "/v1/jobs", "/page/%2e%2e/app.py"]
    statuses = [httpx.get(server.url + path, trust_env=False).status_code for path in paths]
    assert statuses == [200, 200, 200, 401, 401, 401, 404]


def test_a_public_server_answers_to_addresses_and_its_own_name():
    client = TestClient(Guard(Response(), index.ServeOptions(store="", token="t"), on_loopback=False))
    hosts = ["192.0.2.7:8000", socket.gethostname(), "rebound.example"]
    assert [client.get("/health", headers={"Host": host}).status_code for host in hosts] == [200, 200, 403]


def test_a_public_address_needs_a_token(stores, monkeypatch):
    monkeypatch.setenv("KNN_LM_TOKEN", "")
    with pytest.raises(UserError, match="needs a token"):
        index.serve(index.ServeOptions(store=stores, host="0.0.0.0", port=0))


def test_a_server_that_cannot_start_says_why(server, stores, tmp_path, tiny_model, monkeypatch):
    cases = {
        "Cannot listen": {"store": stores, "port": httpx.URL(server.url).port},
        "not a folder": {"store": tmp_path / "absent"},
        "holds none": {"store": tmp_path},
        "weights .* differ": {"store": stores / "markup", "model": tiny_model(seed=1)},
    }
    for cause, options in cases.items():
        with pytest.raises(UserError, match=cause):
            index.serve(index.ServeOptions(**{"port": 0} | options))
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(UserError, match="serve extra"):
        index.serve(index.ServeOptions(store=stores))


def test_requests_past_the_limits_answer_413(server):
    body = json.dumps({"model": "gpt2", "text": "a" * 300_000}).encode()
    headers = {"Content-Type": "application/json"}
    for content in (body, iter([body[:1000], body[1000:]])):  # with a length, and chunked
        response = server.http.post("/v1/score", content=content, headers=headers)
        assert response.status_code == 413 and "200K" in response.json()["error"]["message"]
    assert "65,536" in server.post("score", 413, model="gpt2", text="#" * 70_000)["error"]["message"]
    server.post("completions", 413, model="bloom", prompt="a", max_tokens=10**12)
    server.post("completions", 413, model="gpt2", prompt=["a"] * 257)
    server.upload({"big.txt": b"a " * 3_000_000}, 413, store="big")


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("completions", '{"model": "gpt2", "prompt": [400]}', "ids below"),
        ("completions", '{"model": "gpt2", "prompt": []}', "no tokens"),
        ("completions", '{"model": "gpt2", "prompt": "\\ud800"}', "prompt"),
        ("completions", '{"model": "gpt2", "prompt": "a", "lambda": 1}', "lambda"),
        ("completions", '{"model": "gpt2", "prompt": "a", "knn_weight": NaN}', "knn_weight"),
        ("completions", '{"model": "bart", "prompt": "a", "echo": true}', "echo"),
        ("completions", '{"prompt": "a"}', "No model is named"),
        ("score", '{"model": "bart", "text": "a"}', "Give a source"),
        ("score", '{"model": "gpt2", "text": "a", "source": "b"}', "no source"),
        ("neighbors", '{"model": "gpt2", "text": ""}', "empty"),
        ("neighbors", "{", "JSON"),
    ],
)
def test_bad_requests_name_their_cause(server, route, body, cause):
    response = server.http.post(f"/v1/{route}", content=body, headers={"Content-Type": "application/json"})
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


TEXTS = st.text(max_size=12) | st.lists(st.integers(0, 380), max_size=5)
MIXING = {"k": st.integers(1, 4096), "knn_weight": st.floats(0, 1), "knn_temperature": st.floats(1e-6, 1e12)}
SAMPLING = {
    "temperature": st.floats(0, 2),
    "top_p": st.floats(0, 1),
    "max_tokens": st.integers(0, 4),
    "logprobs": st.integers(0, 20),
    "echo": st.booleans(),
    "stream": st.booleans(),
    "stop": st.lists(st.text(max_size=2), max_size=2),
}
MODEL = {"model": st.sampled_from(["gpt2", "markup", "chat", "bloom", "bart"])}
READING = st.fixed_dictionaries(MODEL | {"text": TEXTS}, optional=MIXING | {"source": st.text(max_size=5)})
WRITING = st.fixed_dictionaries(MODEL | {"prompt": TEXTS}, optional=MIXING | SAMPLING)


@settings(max_examples=150)
@given(
    st.tuples(st.sampled_from(["score", "neighbors"]), READING) | st.tuples(st.just("completions"), WRITING)
)
def test_no_request_breaks_the_server(server, case):
    response = server.http.post(f"/v1/{case[0]}", json=case[1])
    assert response.status_code in (200, 400) and "server_error" not in response.text


@pytest.mark.parametrize("route", ["completions", "chat/completions", "score", "neighbors"])
def test_a_token_that_only_the_tokenizer_has_is_refused(server, route):
    text = "the cat <unembedded 299> sees"
    asked = {
        "completions": {"prompt": text},
        "chat/completions": {"messages": [{"role": "user", "content": text}]},
    }

    refused = server.post(route, 400, model="chat", **asked.get(route, {"text": text}))

    assert "'<unembedded 299>', which the model lacks" in refused["error"]["message"]


def test_every_route_is_described_and_counted(server):
    before = server.metric("knn_requests_total", route="/v1/jobs/{name}", status="404")
    server.http.get("/v1/jobs/absent")
    paths = server.http.get("/openapi.json").json()["paths"]

    assert {
        "/health",
        "/metrics",
        "/v1/completions",
        "/v1/score",
        "/v1/neighbors",
        "/v1/jobs",
    } <= paths.keys()
    wait_for(lambda: server.metric("knn_requests_total", route="/v1/jobs/{name}", status="404") == before + 1)
