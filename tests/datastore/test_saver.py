from pathlib import Path

import numpy as np
import pytest
import torch

from datastore import BuildOptions, Saver, Store, UserError, VerifyOptions, build_datastore, verify_store
from datastore.text import StoredText
from tests.models import sentences
from tests.processes import start_ranks
from tests.reference import assert_same_keys, forward, load, text_rows
from tests.stores import read_store


@pytest.mark.parametrize(
    ("ranks", "samples", "side", "even"),
    [
        (1, 7, "left", True),
        (2, 8, "right", True),
        (2, 5, "left", True),
        (3, 7, "left", True),
        (3, 9, "right", False),
    ],
)
def test_every_sample_is_saved_once_and_in_order(tiny_model, tmp_path, ranks, samples, side, even):
    loop = Path(__file__).with_name("saver_loop.py")

    for rank in start_ranks(ranks, loop, tiny_model(), tmp_path, samples, side, even):
        assert rank.wait().status == 0, rank.stderr

    keys, values, _ = text_rows(tiny_model(), sentences(samples), 128, 64)
    assert Store(tmp_path).values.tolist() == values.tolist()
    assert_same_keys(read_store(tmp_path)[0], keys)


def test_an_encoder_decoder_is_not_shifted(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("datastore.saver.BATCH_BYTES", 1)
    monkeypatch.setattr("datastore.saver.SHARD_BYTES", 400)
    model, _ = load(tiny_model("t5"))
    sources, labels = torch.tensor([[5, 6, 7], [8, 9, 2]]), torch.tensor([[11, 12, 2], [13, 2, 0]])

    with Saver(model, tmp_path):
        for _ in range(3):
            model(input_ids=sources, labels=labels)

    expected = [*forward(model, [5, 6, 7], [11, 12, 2])[0], *forward(model, [8, 9, 2], [13, 2])[0]]
    assert Store(tmp_path).values.tolist() == [11, 12, 2, 13, 2] * 3
    assert_same_keys(read_store(tmp_path)[0], np.array(expected * 3))
    assert verify_store(VerifyOptions(store=tmp_path)).files == 2


def test_generating_adds_no_row_and_the_model_is_left_as_it_was(tiny_model, tmp_path):
    model, _ = load(tiny_model())
    ids = torch.tensor([[5, 6, 7]])
    before = model.generate(ids, max_new_tokens=4)

    with Saver(model, tmp_path):
        model(ids, labels=ids)
        during = model.generate(ids, max_new_tokens=4)

    assert torch.equal(during, before)
    assert Store(tmp_path).values.tolist() == [6, 7]
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_a_saved_store_takes_an_append_and_says_which_rows_lack_text(tiny_model, tmp_path):
    model, tokenizer = load(tiny_model())
    with Saver(model, tmp_path):
        model(torch.tensor([[5, 6, 7]]), labels=torch.tensor([[5, 6, 7]]))

    build_datastore(BuildOptions(corpus=iter(["the cat sees"]), out=tmp_path, append=True))

    text, ids = StoredText(Store(tmp_path)), tokenizer("the cat sees").input_ids
    assert text.store.values.tolist() == [6, 7, *ids[1:]]
    assert text.passage(2).before == ids[:1]
    with pytest.raises(UserError, match="keep no text"):
        text.passage(1)


def test_a_loop_that_fails_leaves_no_usable_store(tiny_model, tmp_path):
    model, _ = load(tiny_model())
    ids = torch.tensor([[5, 6, 7]])

    with pytest.raises(UserError, match="training mode"), Saver(model, tmp_path):
        model(ids, labels=ids)
        model.train()(ids, labels=ids)

    with pytest.raises(UserError, match="unfinished"):
        Store(tmp_path)
    with pytest.raises(UserError, match="holds other files"), Saver(model.eval(), tmp_path):
        pass
