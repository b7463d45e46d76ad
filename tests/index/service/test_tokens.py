import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from index.service.choice import sample
from index.service.spelling import spell
from tests.models import tiny_tokenizer


def sentencepiece_like():
    """As Llama's: a text's first space is dropped, and unknown characters fall back to bytes."""
    pieces = ["▁", "a", "b", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


@pytest.mark.parametrize("tokenizer", [tiny_tokenizer(), sentencepiece_like()], ids=["bytes", "pieces"])
@given(text=st.text("ab  \né語🙂"))
def test_spelled_tokens_join_to_the_text(tokenizer, text):
    ids = tokenizer(text).input_ids
    assert "".join(spell(tokenizer, ids)) == tokenizer.decode(ids)


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [
        (1, 1, [0.1, 0, 0.6, 0.3]),
        (0.5, 1, [1 / 46, 0, 36 / 46, 9 / 46]),
        (1, 0.7, [0, 0, 2 / 3, 1 / 3]),
        (1, 0, [0, 0, 1, 0]),
    ],
)
def test_even_draws_give_the_distribution(temperature, top_p, expected):
    log_probs = torch.tensor([0.1, 0, 0.6, 0.3]).log()
    tokens = [sample(log_probs, temperature, top_p, step / 500) for step in range(500)]
    assert [tokens.count(token) / 500 for token in range(4)] == pytest.approx(expected, abs=0.003)
    assert 1 not in tokens
