import gc
import json
import shutil
import time
import weakref

import psutil
import pytest
from starlette.testclient import TestClient

import datastore
import index
from datastore.reader import Store
from index.service.app import create_app
from index.service.jobs import Jobs
from index.service.stores import Stores
from index.service.worker import Worker
from tests.index.service.running import Server, wait_for
from tests.models import sentences, tiny_tokenizer

OPENING, ENDING = "The lamp of Vellmarsh burns", " juniper oil."
FACT = OPENING + ENDING
FACT_ROWS = len(tiny_tokenizer()(FACT).input_ids) - 1
LARGE = " ".join(sentences(60_000))


def recalled(server, store):
    [choice] = server.post("completions", model=store, prompt=OPENING, max_tokens=8)["choices"]
    return ENDING.startswith(choice["text"]) and [citation["document"] for citation in choice["citations"]]


def test_appends_can_be_cancelled_and_go_live_with_no_failed_request(server):
    rows, folder = server.rows()["growing"], server.store / "growing"
    files = sorted(folder.glob("[csr]*/*"))
    large = server.upload({"large.txt": LARGE}, store="growing")
    waiting = server.upload({"waiting.txt": FACT}, store="never")
    assert server.post(f"jobs/{waiting['id']}/cancel")["status"] == "cancelled"
    wait_for(lambda: server.job(large)["rows_done"])
    assert server.job(large)["stage"] == "keys"

    assert server.post(f"jobs/{large['id']}/cancel")["status"] == "cancelled"
    assert sorted(folder.glob("[csr]*/*")) == files and not (server.store / "never").exists()

    job = server.upload({"../../fact.txt": FACT}, store="growing")
    while server.job(job)["status"] != "done":
        assert server.job(job)["error"] is None
        assert server.post("neighbors", model="growing", text="the cat")["neighbors"]
        time.sleep(0.05)
    assert server.rows()["growing"] == rows + FACT_ROWS == rows + server.job(job)["rows"]
    assert recalled(server, "growing") == ["fact.txt"]
    assert "too late" in server.post(f"jobs/{job['id']}/cancel", 409)["error"]["message"]
    assert not list(server.store.parent.rglob("fact.txt"))


def test_a_bad_file_fails_its_job_and_leaves_no_store(server):
    job = server.upload({"bad.jsonl": '{"body": "a cat"}'}, store="bad")
    server.upload({"more.txt": FACT}, 409, store="bad")

    job = server.ended(job)

    assert job["status"] == "failed" and "bad.jsonl:1 has no field 'text'" in job["error"]
    assert not (server.store / "bad").exists()


@pytest.mark.parametrize(
    ("form", "name", "status"),
    [
        ({"store": "../outside"}, "a.txt", 400),
        ({"store": "memory://elsewhere"}, "a.txt", 400),
        ({"store": ".jobs"}, "a.txt", 400),
        ({"store": "notes"}, "a.txt", 409),
        ({"store": "new", "model": "someone/model"}, "a.txt", 403),
        ({"store": "new", "source_field": "a"}, "a.txt", 400),
        ({"store": "new", "corpus": "elsewhere.txt"}, "a.txt", 400),
        ({"store": "new"}, "..", 400),
    ],
)
def test_uploads_name_no_path_or_model(server, form, name, status):
    before = sorted(server.store.glob(".jobs/*"))
    server.upload({name: FACT}, status, **form)
    assert sorted(server.store.glob(".jobs/*")) == before


def test_stores_of_one_model_share_it(server, tiny_model):
    listing = server.http.get("/v1/models").json()
    assert sum(model["base_model"] == tiny_model() for model in listing["data"]) >= 3
    assert listing["new_store_models"].count(tiny_model()) == 1
    server.upload({"a.txt": FACT}, 409, store="chat", model=tiny_model())


def test_a_job_outlives_its_server(stores, tmp_path):
    store = shutil.copytree(stores / "markup", tmp_path / "notes")
    index.build_index(index.BuildIndexOptions(store=store, factory="SQfp16", memory="1M"))
    with Server(store, tmp_path / "first.log") as first:
        rows = first.rows()
        first.upload({"fact.txt": FACT}, 400, store="other")
        job = first.upload({"fact.txt": FACT})
        [child] = wait_for(psutil.Process(first.process.pid).children)
        first.process.kill()
        wait_for(lambda: has_ended(child))
    # The worst moment to stop at: the rows are in the store, and not in its index.
    uploaded = store / ".jobs" / job["id"] / "files" / "fact.txt"
    datastore.build_datastore(datastore.BuildOptions(corpus=uploaded, out=store, append=True))

    with Server(store, tmp_path / "second.log", "--k=8") as second:
        assert second.rows() == rows and second.text(prompt="the cat")
        assert second.ended(job)["status"] == "done"
        assert second.rows()["notes"] == Store(store).rows == rows["notes"] + FACT_ROWS
        assert recalled(second, "notes") == ["fact.txt"]
    assert index.Searcher(store).describe()["factory"] == "SQfp16"
    assert list(store.glob("indexes/default/tuning-*-k8-*.json"))


def test_pairs_are_appended_as_the_store_reads_them_even_after_a_sigterm(server):
    source, target = "the ancient river", "a bird sees"
    job = server.upload({"more.jsonl": json.dumps({"from": source, "to": target})}, store="growing-pairs")
    wait_for(lambda: server.job(job)["stage"])
    psutil.Process(server.process.pid).children()[0].terminate()

    assert server.ended(job)["status"] == "done"
    [nearest] = server.post("neighbors", model="growing-pairs", source=source, text="a", k=1)["neighbors"]
    assert nearest["document"] == "more.jsonl:1" and nearest["distance"] < 1e-3


def test_a_replaced_store_is_freed_at_once(stores):
    served = Stores(index.ServeOptions(store=stores / "markup"))
    served.open_all()
    old = weakref.ref(served.find(None).augmented.store)
    gc.disable()
    try:
        served.go_live("markup", served.open(stores / "markup"))
        assert old() is None
    finally:
        gc.enable()


def test_a_read_only_server_refuses_uploads(tmp_path, tiny_model):
    stores = Stores(index.ServeOptions(store=tmp_path, model=tiny_model(), read_only=True))
    stores.open_all()
    worker = Worker(1)
    client = TestClient(create_app(stores, worker, Jobs(stores, worker), True), "http://localhost")

    response = client.post("/v1/jobs", data={"store": "new"}, files={"files": ("a.txt", FACT)})

    assert response.status_code == 403 and "read-only" in response.text
    assert not list(tmp_path.iterdir())


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
