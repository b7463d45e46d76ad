import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import transformers

from datastore import UserError
from index import EvalOptions, GenerateOptions, KnnLM, evaluate, generate
from tests.processes import Process, run_json
from tests.reference import load


@pytest.fixture(scope="module")
def wrapped(world):
    model, tokenizer = load(world.model)
    return model, tokenizer, KnnLM(model, world.store)


def uncached_scores(model, sequence, prompt_length):
    log_probs = model(sequence[None]).logits[0, prompt_length - 1 : -1]
    return log_probs.gather(1, sequence[prompt_length:, None])[:, 0]


def test_log_probabilities_equal_those_of_eval(world, wrapped, tmp_path):
    model, tokenizer, knn = wrapped
    texts = [
        text[:length].rpartition(" ")[0] for text, length in zip(world.texts, (110, 30, 60), strict=False)
    ]
    result = evaluate(
        EvalOptions(store=world.store, corpus=iter(texts), dtype="float32", per_token=tmp_path / "t")
    )
    batch = tokenizer(texts, padding=True, return_tensors="pt")

    with knn:
        scores = [uncached_scores(model, torch.tensor(ids), 1) for ids in tokenizer(texts).input_ids]
        loss = model(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss

    assert result.settings["mixing"] == "gate"
    np.testing.assert_allclose(torch.cat(scores), pq.read_table(tmp_path / "t")["knn_log_prob"], atol=2e-3)
    assert loss.exp().item() == pytest.approx(result.knn_perplexity, rel=1e-3)


@pytest.mark.parametrize("settings", [{}, {"do_sample": True, "top_k": 0}, {"num_beams": 3}])
def test_cached_and_padded_generation_scores_as_a_plain_pass(world, wrapped, settings):
    model, tokenizer, knn = wrapped
    batch = tokenizer(
        [world.texts[0][:70], "the cat"], padding=True, padding_side="left", return_tensors="pt"
    )

    with knn:
        output = model.generate(
            **batch, max_new_tokens=10, output_logits=True, return_dict_in_generate=True, **settings
        )
        chosen = model.compute_transition_scores(output.sequences, output.logits, output.get("beam_indices"))
        for sequence, mask, scores in zip(output.sequences, batch.attention_mask, chosen, strict=True):
            expected = uncached_scores(model, sequence[len(mask) - mask.sum() :], mask.sum())
            torch.testing.assert_close(scores, expected, atol=2e-3, rtol=0)


def test_a_loop_with_its_own_cache(world, wrapped):
    model, tokenizer, knn = wrapped
    ids = torch.tensor([tokenizer(world.texts[0]).input_ids[:12]])

    with knn:
        cache = transformers.DynamicCache()
        steps = [model(part, cache=cache).logits for part in ids.split([9, 1, 2], 1)]
        torch.testing.assert_close(torch.cat(steps, 1), model(ids).logits, atol=2e-3, rtol=0)


def test_an_encoder_decoder(pairs_world, tmp_path):
    model, tokenizer = load(pairs_world.model)
    pair = {"en": "the cat sees a dog", "de": "a bird finds the river"}
    options = {"store": pairs_world.store, "dtype": "float32"}
    result = evaluate(EvalOptions(corpus=[pair], **options, **pairs_world.fields))
    batch = tokenizer([pair["en"]], text_target=[pair["de"]], return_tensors="pt")

    with KnnLM(model, pairs_world.store):
        loss, [greedy] = model(**batch).loss, model.generate(batch.input_ids, max_new_tokens=8)

    assert loss.exp().item() == pytest.approx(result.knn_perplexity, rel=1e-3)
    generated = generate(GenerateOptions(prompt=pair["en"], max_new_tokens=8, **options))
    assert generated.text == tokenizer.decode(greedy, skip_special_tokens=True)


def test_streaming_and_banned_tokens(wrapped):
    model, tokenizer, knn = wrapped
    ids, streamer = torch.tensor([[5, 6]]), transformers.TextIteratorStreamer(tokenizer)

    with knn:
        [free] = model.generate(ids, max_new_tokens=8, streamer=streamer)
        [held] = model.generate(ids, max_new_tokens=8, suppress_tokens=free[2:].tolist())

    assert "".join(streamer) == tokenizer.decode(free)
    assert not set(held[2:].tolist()) & set(free[2:].tolist())


def test_leaving_restores_the_model(wrapped):
    model, _, knn = wrapped
    ids = torch.tensor([[5, 6, 7]])
    before, attributes = model(ids).logits, set(vars(model))

    with pytest.raises(UserError, match="already inside"), knn:
        assert not torch.allclose(model(ids).logits, before.log_softmax(-1), atol=0.01)
        knn.__enter__()

    assert torch.equal(model(ids).logits, before)
    assert set(vars(model)) == attributes
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_another_model_is_refused(world, tiny_model):
    with pytest.raises(UserError, match="differ"):
        KnnLM(load(tiny_model(seed=1))[0], world.store)


def test_the_command_continues_stored_text(world):
    words = world.train[3].split()
    command = ["knn-lm", "generate", world.store, "--prompt", " ".join(words[:12]), "--max-new-tokens", "10"]

    result = run_json(*command, "--exact", "--k", "1", "--temperature", "1", "--weight", "0.9")

    assert result["tokens"] == 10
    assert world.train[3].startswith(" ".join(words[:12]) + result["text"])
    samples = [run_json(*command, "--sample", "--seed", seed)["text"] for seed in (1, 1, 2)]
    assert samples[0] == samples[1] != samples[2]
    assert "room for" in Process(*command, "--max-new-tokens", "500").error()
