import copy
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sentencepiece
import transformers

from datastore.corpus import encode as encoding
from datastore.corpus import pieces
from datastore.corpus.encode import opening_token
from datastore.errors import UserError
from datastore.windows import IGNORED, SOURCE, Windowing, text_tokens
from tests.datastore.corpus.reading import WINDOWING, by_document, encode, write
from tests.models import BOS, EOS, sentences, tiny_tokenizer

FIELDS = {"source_field": "a", "target_field": "b"}
PAIRS = [{"a": a, "b": b} for a, b in zip(sentences(30, 1), sentences(30, 2), strict=True)]
TRANSLATING = Windowing(128, 64, encoder_decoder=True)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(encoding, "BATCH", 500)
    monkeypatch.setattr(pieces, "PIECE", 300)


@pytest.fixture(scope="module")
def tokenizer():
    return tiny_tokenizer("<s> $A </s>")


@pytest.fixture(scope="module")
def marian(tmp_path_factory):
    """A slow tokenizer, with different SentencePiece models for sources and targets."""
    folder, vocabulary = tmp_path_factory.mktemp("marian"), ["<pad>"]
    for name, size in (("source.spm", 50), ("target.spm", 32)):
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences(200)), model_writer=model, vocab_size=size, minloglevel=2
        )
        write(folder / name, model.getvalue())
        vocabulary += sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).id_to_piece(
            [*range(size)]
        )
    write(
        folder / "vocab.json", json.dumps({piece: id for id, piece in enumerate(dict.fromkeys(vocabulary))})
    )
    return transformers.MarianTokenizer(
        *(str(folder / name) for name in ("source.spm", "target.spm", "vocab.json"))
    )


def test_the_opening_token_is_the_one_really_used():
    found = [opening_token(tiny_tokenizer(template)) for template in ("$A", "$A </s>", "<s> $A", "</s> $A")]
    assert found == [None, None, BOS, EOS]


@pytest.mark.parametrize("kind", ["tokenizer", "marian"])
def test_documents_are_laid_out_as_if_each_came_alone(request, tmp_path, kind):
    tokenizer = request.getfixturevalue(kind)
    texts = [*sentences(20), " ".join(sentences(100)), "a", " ".join(sentences(50, 1))]

    block = encode(tokenizer, write(tmp_path / "a.jsonl", [None, *texts, {"text": ""}]))

    expected = [text_tokens(np.array(tokenizer(text)["input_ids"]), WINDOWING) for text in texts]
    assert block.tokens.tolist() == np.concatenate(expected).tolist()
    assert block[1:] == ([f"a.jsonl:{line}" for line in range(2, 25)], 2, False)


def test_truncation_and_padding_saved_with_the_tokenizer_are_ignored(tmp_path, tokenizer):
    saved = copy.deepcopy(tokenizer)
    saved.backend_tokenizer.enable_truncation(4)
    saved.backend_tokenizer.enable_padding()
    block = encode(saved, write(tmp_path / "a.jsonl", sentences(5)))
    assert by_document(block) == tokenizer(sentences(5))["input_ids"]


def test_max_tokens_cuts_text_exactly(tmp_path, tokenizer):
    file = write(tmp_path / "a.jsonl", ["the cat", " ".join(sentences(100)), "a dog"])
    whole = encode(tokenizer, file)
    first, total = len(by_document(whole)[0]), len(whole.tokens)

    for limit in (0, 1, first, first + 1, 700, total, total + 1):
        block = encode(tokenizer, file, max_tokens=limit)
        assert block.tokens.tolist() == whole.tokens[:limit].tolist()
        assert block.names == whole.names[: len(by_document(block))]
        assert block.full == (limit <= total)


def test_what_lies_past_max_tokens_is_not_an_error(tmp_path, tokenizer):
    file = write(tmp_path / "a.jsonl", '"the cat sees the dog"\nbroken')
    assert len(encode(tokenizer, file, max_tokens=3).tokens) == 3
    with pytest.raises(UserError, match="a.jsonl:2"):
        encode(tokenizer, file)


def test_max_tokens_never_cuts_a_pair(tmp_path, tokenizer):
    file = write(tmp_path / "a.jsonl", PAIRS)
    whole = by_document(encode(tokenizer, file, **FIELDS))
    ten = sum(map(len, whole[:10]))
    for limit, count in ((ten - 1, 9), (ten, 10), (ten + 1, 10), (1, 0)):
        block = encode(tokenizer, file, max_tokens=limit, **FIELDS)
        assert (by_document(block), block.full) == (whole[:count], True)


@pytest.mark.parametrize("template, opening", [("$A", []), ("<s> $A", [BOS]), ("<s> $A </s>", [BOS])])
def test_causal_pairs_label_the_target_and_one_eos(tmp_path, template, opening):
    bare = tiny_tokenizer()
    block = encode(
        tiny_tokenizer(template), write(tmp_path / "a.jsonl", PAIRS), source_prefix="so ", **FIELDS
    )

    for pair, ids, labels in zip(PAIRS, by_document(block), by_document(block, "label"), strict=True):
        source, target = opening + bare.encode("so " + pair["a"]), bare.encode(pair["b"]) + [EOS]
        assert (ids, labels) == (source + target, [IGNORED] * len(source) + target)
    assert not (block.tokens["flags"] & SOURCE).any()


@pytest.mark.parametrize("kind", ["tokenizer", "marian"])
def test_encoder_decoder_pairs(request, tmp_path, kind):
    tokenizer = request.getfixturevalue(kind)
    expected = [tokenizer(pair["a"], text_target=pair["b"]) for pair in PAIRS]
    context = max(len(one[side]) for one in expected for side in ("input_ids", "labels"))
    windowing = Windowing(context, 1, encoder_decoder=True)

    block = encode(tokenizer, write(tmp_path / "a.jsonl", PAIRS), windowing=windowing, **FIELDS)

    in_source = block.tokens["flags"] & SOURCE > 0
    assert by_document(block) == [one["input_ids"] + one["labels"] for one in expected]
    assert block.tokens["id"][in_source].tolist() == [id for one in expected for id in one["input_ids"]]
    assert block.tokens["label"].tolist() == np.where(in_source, IGNORED, block.tokens["id"]).tolist()


def test_an_encoder_decoder_refuses_plain_text(tmp_path, tokenizer):
    with pytest.raises(UserError, match="--source-field"):
        encode(tokenizer, write(tmp_path / "a.txt", "text"), windowing=TRANSLATING)


@pytest.mark.parametrize("words, unit", [(200, "tokens"), (5_000_000, "characters")])
def test_a_long_pair_is_refused_or_counted(tmp_path, tokenizer, words, unit):
    pairs = [{"prompt": "a", "completion": "cat " * count} for count in (1, words, 2)]
    file = write(tmp_path / "a.jsonl", pairs)
    with pytest.raises(UserError, match=f"a.jsonl:2 is .* {unit} long.*--skip-long"):
        encode(tokenizer, file)
    assert encode(tokenizer, file, skip_long=True)[1:3] == (["a.jsonl:1", "a.jsonl:3"], 1)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "arrow"])
def test_tokenised_records_lose_only_padding_and_their_unlabelled_tail(tmp_path, tokenizer, suffix):
    no = IGNORED
    records = [
        {"input_ids": [0, 0, 5, 6, 7], "labels": [0, 0, 5, 9, 7], "attention_mask": [0, 0, 1, 1, 1]},
        {"input_ids": [5, 6, 7, 8, 0], "labels": [no, no, 7, no, 0], "attention_mask": [1, 1, 1, 1, 0]},
        {"input_ids": [5, 6], "labels": [5, no], "attention_mask": [1, 1]},
        {"input_ids": [], "labels": [], "attention_mask": []},
    ]
    file, table = write(tmp_path / f"a.{suffix}", records * 300), pa.Table.from_pylist(records * 300)
    if suffix == "parquet":
        pq.write_table(table, file)
    if suffix == "arrow":
        with pa.ipc.new_stream(file, table.schema) as writer:
            writer.write_table(table)

    block = encode(tokenizer, file)

    assert by_document(block) == [[5, 6, 7]] * 600
    assert by_document(block, "label") == [[no, 9, 7], [no, no, 7]] * 300
    assert block.skipped == 600


def test_tokenised_records_of_an_encoder_decoder(tmp_path, tokenizer):
    record = {"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0], "labels": [7, 8, 9, IGNORED]}
    tokens = encode(tokenizer, write(tmp_path / "a.jsonl", [record]), windowing=TRANSLATING).tokens
    assert tokens["id"].tolist() == [5, 6, 7, 8, 9]
    assert tokens["label"].tolist() == [IGNORED, IGNORED, 7, 8, 9]
    assert (tokens["flags"] & SOURCE > 0).tolist() == [True, True, False, False, False]


@pytest.mark.parametrize(
    "ids, labels, cause",
    [
        ([1, 2**32 + 1], [1, 1], "4294967297, outside"),
        ([1, 2], [1, -1], "-1, outside"),
        ([1, 2], [1], "different lengths"),
        ([1, 2.5], [1, 2], "not a list of integers"),
        ([[1, 2], [1]], [1, 2], "not a list of integers"),
    ],
)
def test_bad_tokenised_records(tmp_path, tokenizer, ids, labels, cause):
    with pytest.raises(UserError, match=f"a.jsonl:1 .*{cause}"):
        encode(tokenizer, write(tmp_path / "a.jsonl", [{"input_ids": ids, "labels": labels}]))


def test_the_peers_windows_give_the_peers_values(shared):
    gpt2 = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    windows = shared / "peers/memory-decoder/windows_train.arrow"
    labels = encode(gpt2, windows, windowing=Windowing(1024, 512)).tokens["label"]
    values = np.fromfile(shared / "peers/knn-transformers/dstore_gpt2_6143_768_vals.npy", np.int32)
    assert labels[labels != IGNORED].tolist() == values.tolist()


CHAT = [
    {"role": "system", "content": "green"},
    {"role": "user", "content": "say a cat"},
    {"role": "assistant", "content": "a cat"},
    {"role": "user", "content": "a dog"},
    {"role": "assistant", "content": "a dog"},
]
TURNS = "{% for m in messages %}<s>{{ m.role }}\n BODY{{ '\n' }}{% endfor %}"
TEMPLATES = {
    "plain": "{{ m.content }}</s>",
    "marked": "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}</s>{% endgeneration %}"
    "{% else %}{{ m.content }}</s>{% endif %}",
    "special last turn": "{% if loop.last %}<think></think>{% endif %}{{ m.content | trim }}</s>",
}


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("fast", [True, False])
def test_only_the_answers_of_a_chat_are_labelled(tmp_path, template, fast):
    tokenizer = tiny_tokenizer("<s> $A") if fast else transformers.ByT5Tokenizer()
    tokenizer.chat_template = TURNS.replace(" BODY", TEMPLATES[template])
    file = write(tmp_path / "a.jsonl", [{"chat": CHAT}, {"chat": CHAT[:2]}, {"chat": None}])

    block = encode(tokenizer, file, messages_field="chat", windowing=Windowing(256, 1))

    labels, ids = block.tokens["label"], block.tokens["id"].tolist()
    assert tokenizer.decode(labels[labels != IGNORED]) == "a cat</s>a dog</s>"
    assert ids == tokenizer.apply_chat_template(CHAT, return_dict=False)[: len(ids)]
    assert block.skipped == 2


@pytest.mark.parametrize("closing, labelled", [(" </s>", "a cat </s>a dog </s>"), ("", "a cata dog")])
def test_an_answer_includes_the_special_token_that_closes_it(tmp_path, closing, labelled):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}" + closing + "{% endfor %}"
    )
    labels = encode(tokenizer, write(tmp_path / "a.jsonl", [{"messages": CHAT}])).tokens["label"]
    assert tokenizer.decode(labels[labels != IGNORED]) == labelled


def test_a_real_chat_template(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    labels = encode(tokenizer, write(tmp_path / "a.jsonl", [{"messages": CHAT[1:]}])).tokens["label"]
    assert tokenizer.decode(labels[labels != IGNORED]) == "a cat<|im_end|>a dog<|im_end|>"


@pytest.mark.parametrize(
    "template, messages, cause",
    [
        (None, CHAT, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", CHAT, "a.jsonl:1: roles must alternate"),
        ("x", [{"from": "gpt", "value": "hi"}], "a.jsonl:1 is not a chat"),
    ],
)
def test_bad_chats(tmp_path, template, messages, cause):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    with pytest.raises(UserError, match=cause):
        encode(tokenizer, write(tmp_path / "a.jsonl", [{"messages": messages}]))
