"""A long text must give the tokens of the whole string, however it is cut."""

import functools
import gzip
import json
import random
from unittest.mock import patch

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from datastore.corpus import pieces, streams
from datastore.errors import UserError
from tests.datastore.corpus.reading import encode, write
from tests.models import sentences

PRETRAINED = ["distilbert/distilgpt2", "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M"]
TRAINED = ["llama2", "digit-groups"]


def noise(alphabet, length):
    return "".join(random.Random(0).choices(alphabet, k=length))


HARD = {
    "no spaces": noise("abcdefgh/+=XYZ", 6000),
    "chinese": noise("的一是不了人我在有他这中大来上，。😀", 6000),
    "digits": noise("0123456789", 6001),
    "runs": "".join(f"x{mark * (1501 + 7 * number)}" for number, mark in enumerate("a-= \n0.\t")),
    "periods": "".join(unit * 701 for unit in ("ab", "a ", "-=", "the cat ", "\n ", "abc")),
    "specials": "a</s> b <|endoftext|>\n<s>" * 300,
}


@functools.cache
def load(name):
    if name in PRETRAINED:
        return transformers.AutoTokenizer.from_pretrained(name)
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True))
    if name == "llama2":  # no pre-tokenizer, so tokens may span words
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:  # as in Llama 3, where a digit's token depends on where its number began
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\d{1,3}| ?[^\s\d]+|\s+"), "isolated")
    specials = ["<unk>", "<s>", "</s>"]
    trainer = trainers.BpeTrainer(
        vocab_size=900, special_tokens=specials, max_token_length=16, show_progress=False
    )
    tokenizer.train_from_iterator([*sentences(100), *HARD.values()], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def assert_same_tokens(tokenizer, text, folder, piece):
    with patch.object(pieces, "PIECE", piece), patch.object(streams, "CHUNK", 3000):
        block = encode(tokenizer, write(folder / "long.txt", text))
    assert block.tokens["id"].tolist() == tokenizer(text, verbose=False)["input_ids"]


@pytest.mark.parametrize("name", PRETRAINED + TRAINED)
def test_peps(shared, tmp_path, name):
    with gzip.open(shared / "data/peps/test.jsonl.gz") as file:
        text = "".join(json.loads(line)["text"] for line in file)
    tokenizer = load(name)

    assert_same_tokens(tokenizer, text, tmp_path, piece=1000)
    cut = pieces.cut("peps", [text], lambda text: tokenizer.encode(text, add_special_tokens=False))
    assert max(len(piece.text) for piece in cut) < 2 * pieces.PIECE < len(text)


@pytest.mark.parametrize("name", PRETRAINED + TRAINED)
@pytest.mark.parametrize("kind", HARD)
def test_text_without_easy_cuts(tmp_path, name, kind):
    assert_same_tokens(load(name), HARD[kind], tmp_path, piece=300)


@given(
    st.lists(st.tuples(st.text("ab1 -\n.é", min_size=1, max_size=5), st.integers(1, 300)), max_size=12),
    st.sampled_from(PRETRAINED[:2] + TRAINED),
    st.integers(300, 400),
)
def test_any_runs(tmp_path_factory, runs, name, piece):
    text = "start" + "".join(unit * count for unit, count in runs)
    assert_same_tokens(load(name), text, tmp_path_factory.getbasetemp(), piece)


def test_text_without_spaces_is_still_cut(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE", 500)
    tokenise = functools.partial(load(PRETRAINED[0]).encode, add_special_tokens=False)
    for kind in ("no spaces", "chinese"):
        assert max(len(piece.text) for piece in pieces.cut("a", [HARD[kind]], tokenise)) < 1000


def test_a_run_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(pieces, "UNCUT_LIMIT", 100_000)
    with pytest.raises(UserError, match="a.txt cannot be cut"):
        list(pieces.cut("a.txt", ["a" * 200_000], load(PRETRAINED[0]).encode))
