"""Real `knn-lm serve` processes, and stores for them."""

import json
import re
import subprocess
import sys
import time
from pathlib import Path

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

import datastore
import index

PATIENCE = 180
TOKEN = "sesame"
MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>"


def make_store(folder, model, records, **options):
    corpus = Path(folder).parent.parent / f"{Path(folder).name}.jsonl"
    Path(folder).parent.mkdir(exist_ok=True)
    corpus.write_text("".join(json.dumps(record) + "\n" for record in records))
    datastore.build_datastore(
        datastore.BuildOptions(corpus=corpus, out=folder, model=model, dtype="float32", **options)
    )
    index.build_index(index.BuildIndexOptions(store=folder, dtype="float32"))


def wait_for(check):
    deadline = time.monotonic() + PATIENCE
    while not (result := check()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


class Server:
    def __init__(self, store, log, *flags, token=None):
        self.store, self.log = Path(store), log
        command = [
            sys.executable,
            "-c",
            "from index.cli import knn_lm_main; knn_lm_main()",
            "serve",
            str(store),
        ]
        command += ["--port=0", "--dtype=float32", *flags, *([f"--token={token}"] if token else [])]
        with log.open("w") as out:
            self.process = subprocess.Popen(command, stderr=out)
        wait_for(lambda: self.process.poll() is not None or "Serving" in log.read_text())
        assert self.process.poll() is None, log.read_text()
        self.url = wait_for(lambda: re.search(r"at (http://\S+)\n", log.read_text()))[1]
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=PATIENCE, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=token or "none", max_retries=0)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.openai.close()
        self.process.terminate()
        try:
            self.process.wait(30)
        finally:
            self.process.kill()
        assert "Traceback" not in self.log.read_text(), self.log.read_text()

    def post(self, route, status=200, **body):
        response = self.http.post(f"/v1/{route}", json=body)
        assert response.status_code == status, response.text
        return response.json()

    def text(self, **body):
        return self.post("completions", **body)["choices"][0]["text"]

    def upload(self, files, status=202, **form):
        response = self.http.post("/v1/jobs", data=form, files=[("files", file) for file in files.items()])
        assert response.status_code == status, response.text
        return response.json()

    def job(self, job):
        return self.http.get(f"/v1/jobs/{job['id']}").json()

    def ended(self, job):
        wait_for(lambda: self.job(job)["status"] not in ("queued", "running"))
        return self.job(job)

    def rows(self):
        return {model["id"]: model["rows"] for model in self.http.get("/v1/models").json()["data"]}

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())
