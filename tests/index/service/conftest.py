import shutil

import pytest
import transformers

from tests.index.service.running import MARKUP, TOKEN, Server, make_store
from tests.models import sentences

TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'robot' %}{{ raise_exception('No robots') }}{% endif %}"
    "{{ m.role }}: {{ m.content }}\n{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
LIMITS = ["--max-queue=20", "--max-batch=8", "--max-request-size=200K", "--max-upload-size=5M"]


@pytest.fixture(scope="session")
def documents():
    """Enough text to tune a gate on."""
    return [" ".join(sentences(6, seed)) for seed in range(90)]


@pytest.fixture(scope="session")
def stores(tmp_path_factory, tiny_model, documents):
    """A folder with stores of several kinds of model, which no test changes."""
    root = tmp_path_factory.mktemp("service") / "stores"
    chat = shutil.copytree(tiny_model("mistral", bos=True), root.parent / "chat-model")
    (chat / "chat_template.jinja").write_text(TEMPLATE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(chat)
    tokenizer.add_tokens([f"<unembedded {number}>" for number in range(300)])
    tokenizer.save_pretrained(chat)
    texts = [{"text": text} for text in documents]
    make_store(root / "gpt2", tiny_model(), texts, context=32)
    make_store(root / "markup", tiny_model(), [{"text": f"the cat {MARKUP} sees"}])
    make_store(root / "chat", str(chat), texts[:5])
    make_store(root / "bloom", tiny_model("bloom"), texts[:5])
    pairs = [{"from": a, "to": b} for a, b in zip(sentences(30, 1), sentences(30, 2), strict=True)]
    make_store(root / "bart", tiny_model("bart"), pairs, source_field="from", target_field="to")
    make_store(
        root / "t5", tiny_model("t5"), pairs, source_field="from", target_field="to", source_prefix="a cat: "
    )
    return root


@pytest.fixture(scope="session")
def server(stores):
    """It serves a copy, to which tests may add stores."""
    root = shutil.copytree(stores, stores.with_name("served"))
    shutil.copytree(stores / "markup", root / "growing")
    shutil.copytree(stores / "t5", root / "growing-pairs")
    (root / "notes").mkdir()
    shutil.rmtree(shutil.copytree(stores / "markup", root / "textless") / "corpora")  # as import leaves it
    with Server(
        root, root.with_name("server.log"), *LIMITS, "--allow-host=knn.example", token=TOKEN
    ) as running:
        yield running
