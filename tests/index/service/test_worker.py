from index.service.choice import Delta
from index.service.completions import complete
from index.service.config import ServeOptions
from index.service.schemas import CompletionRequest
from index.service.stores import Stores
from index.service.worker import Ticket, Worker
from tests.models import EOS


def test_a_late_request_overtakes_a_long_one(stores):
    served, worker, ended = Stores(ServeOptions(store=stores, dtype="float32")), Worker(8), []
    for name in ("gpt2", "markup"):
        served.go_live(name, served.open(stores / name))

    def submit(**fields):
        request = CompletionRequest(prompt="the cat", logit_bias={EOS: -100}, **fields)
        ticket = Ticket(lambda sent: ended.extend([request.model] if isinstance(sent, Delta) else []))
        worker.submit(complete(request, served.retrieval(request), 1000, ticket), ticket)

    def after(turns):
        for _ in range(turns):
            worker.turn(patience=0)
        return ended

    submit(model="gpt2", max_tokens=20, n=2)
    assert after(5) == []
    submit(model="markup", max_tokens=3)
    assert after(2) == ["markup"]
    assert after(12) == ["markup", "gpt2", "gpt2"]  # with no turn lost
