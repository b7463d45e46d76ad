"""Stored keys equal those of a plain forward pass, for every kind of model."""

import json
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers

from datastore import BuildOptions, Store, UserError, build_datastore
from datastore.config import LoadOptions
from datastore.hook import find_layer
from datastore.keys import KeyExtractor
from datastore.model import fingerprint, load_model
from datastore.windows import Span, Windowing, text_tokens
from tests.models import CAUSAL, ENCODER_DECODER, EOS, sentences
from tests.reference import assert_same_keys, forward, load, text_rows
from tests.stores import read_store, read_streams

TEXTS = [" ".join(sentences(6)), *sentences(12, seed=1, words=(1, 12))]
CPU = torch.device("cpu")


@pytest.fixture
def build(tmp_path):
    def rows(corpus, model, **options):
        options = {"dtype": "float32", "context": 32, "workers": 1} | options
        build_datastore(BuildOptions(corpus=iter(corpus), model=model, out=tmp_path / "store", **options))
        return read_store(tmp_path / "store")

    return rows


@pytest.mark.parametrize("bos", [False, True])
@pytest.mark.parametrize("family", CAUSAL)
def test_causal_models(build, tiny_model, family, bos):
    keys, values = build(TEXTS, tiny_model(family, bos), shard_rows=70)

    expected_keys, expected_values, _ = text_rows(tiny_model(family, bos), TEXTS, 32, 16)
    assert values.tolist() == expected_values.tolist()
    assert_same_keys(keys, expected_keys)


@pytest.mark.parametrize(("family", "bos"), [("gpt2", False), ("llama", True), ("opt", True)])
def test_the_final_hidden_state_at_seams(build, tiny_model, family, bos):
    keys, _ = build(TEXTS, tiny_model(family, bos), layer="final", stride=32, shard_rows=32)

    assert_same_keys(keys, text_rows(tiny_model(family, bos), TEXTS, 32, 32, final=True)[0])


@pytest.mark.parametrize("family", ["t5", "bart", "marian", "gpt2"])
def test_only_the_target_of_a_pair_gives_rows(build, tiny_model, family):
    pairs = [{"en": en, "de": de} for en, de in zip(sentences(9), sentences(9, seed=1), strict=True)]
    fields = {"source_field": "en", "target_field": "de", "source_prefix": "the "}

    keys, values = build(pairs, tiny_model(family), context=64, batch_tokens=100, shard_rows=10, **fields)

    model, tokenizer = load(tiny_model(family))
    expected_keys, expected_values = [], []
    for pair in pairs:
        source, target = tokenizer("the " + pair["en"]).input_ids, tokenizer(pair["de"]).input_ids
        if family in ENCODER_DECODER:
            expected_keys += list(forward(model, source, target)[0])
        else:
            expected_keys += list(forward(model, source + target)[0][len(source) - 1 :])
            target.append(EOS)
        expected_values += target
    assert values.tolist() == expected_values
    assert_same_keys(keys, np.array(expected_keys))


def test_the_rows_of_the_peers(shared, tmp_path):
    peer = shared / "peers/memory-decoder"
    windows, model = peer / "windows_train.arrow", "distilbert/distilgpt2"

    build_datastore(BuildOptions(corpus=windows, model=model, out=tmp_path, dtype="float32"))

    (keys, values), (their_keys, their_values) = read_store(tmp_path), read_streams(*peer.glob("dstore_*"))
    assert values.tolist() == their_values.tolist()
    np.testing.assert_allclose(keys, their_keys, rtol=2**-10, atol=1e-5)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_half_precision_on_long_windows_only_rounds(build, tiny_model, tmp_path, family):
    config = transformers.AutoConfig.from_pretrained(tiny_model(family))
    config.max_position_embeddings, config.initializer_range = 400, 0.1
    folder = shutil.copytree(tiny_model(family), tmp_path / "model")
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    texts = [" ".join(sentences(60))]

    keys, _ = build(texts, folder, dtype="bfloat16", context=400)

    expected = text_rows(folder, texts, 400, 200)[0]
    assert np.linalg.norm(keys - expected, axis=1).max() < 0.05 * np.linalg.norm(expected, axis=1).mean()


@pytest.mark.parametrize(("family", "packs"), [("gpt2", True), ("llama", True), ("bloom", False)])
def test_documents_are_packed_only_where_they_stay_apart(tiny_model, family, packs):
    model, _ = load(tiny_model(family))

    assert KeyExtractor(model, find_layer(model, None), Windowing(32, 16)).packs is packs


def test_an_adapter(build, tiny_model, tmp_path):
    model, _ = load(tiny_model("llama"))
    adapted = peft.get_peft_model(
        model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    )
    adapted.save_pretrained(tmp_path / "adapter")
    unmerged = fingerprint(adapted)
    adapted.merge_and_unload().save_pretrained(shutil.copytree(tiny_model("llama"), tmp_path / "merged"))

    keys, _ = build(TEXTS, tmp_path / "adapter")

    assert_same_keys(keys, text_rows(tmp_path / "merged", TEXTS, 32, 16)[0])
    stored = Store(tmp_path / "store").settings.fingerprint
    assert stored.matches(unmerged)
    assert not stored.matches(fingerprint(load(tiny_model("llama"))[0]))


def test_a_device_map(build, tiny_model):
    keys, _ = build(TEXTS, tiny_model("llama"), device_map="auto")

    assert_same_keys(keys, text_rows(tiny_model("llama"), TEXTS, 32, 16)[0])


def test_a_model_with_a_block_on_disk_keeps_its_keys_and_fingerprint(tiny_model, tmp_path):
    places = dict.fromkeys(
        ["model.embed_tokens", "model.layers.1", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    split = transformers.AutoModelForCausalLM.from_pretrained(
        tiny_model("llama"), device_map=places | {"model.layers.0": "disk"}, offload_folder=tmp_path
    )
    whole, _ = load(tiny_model("llama"))
    windowing, ids = Windowing(32, 16), np.arange(3, 30)

    keys = KeyExtractor(split, find_layer(split, None), windowing).keys(Span.of(text_tokens(ids, windowing)))

    assert_same_keys(keys.numpy(), forward(whole, ids[:-1].tolist())[0])
    assert fingerprint(split) == fingerprint(whole)


def test_the_fingerprint_ignores_the_dtype_but_not_a_weight(tiny_model):
    dtypes = ("float32", "bfloat16", "float16")
    prints = [load_model(tiny_model(), LoadOptions(dtype=dtype), CPU).fingerprint for dtype in dtypes]
    scaled, _ = load(tiny_model())
    scaled.transformer.h[1].ln_2.weight.data[3] *= 1.1

    assert all(one.matches(other) for one in prints for other in prints)
    assert not any(one.matches(fingerprint(scaled)) for one in prints)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_running_out_of_memory_halves_the_batch(tiny_model, device, capsys):
    model, tokenizer = load(tiny_model())
    windowing, most = Windowing(32, 16), [70]

    def limit(_, args):
        if args[0].numel() > most[0]:
            raise torch.OutOfMemoryError

    model.to(device).transformer.wte.register_forward_pre_hook(limit)
    span = Span.of(
        np.concatenate([text_tokens(np.array(ids), windowing) for ids in tokenizer(TEXTS).input_ids])
    )
    extractor = KeyExtractor(model, find_layer(model, None), windowing)

    assert_same_keys(extractor.keys(span).cpu().numpy(), text_rows(tiny_model(), TEXTS, 32, 16)[0])
    assert "Out of GPU memory" in capsys.readouterr().err
    most[0] = 20
    with pytest.raises(UserError, match="One window does not fit"):
        extractor.keys(span)


@pytest.mark.parametrize("avx512", [False, True])
@pytest.mark.parametrize("lines", [1, 20])
def test_the_layers_for_each_kind_of_cpu_give_the_same_logits(tiny_model, monkeypatch, avx512, lines):
    for module in ("hardware", "speedups"):
        monkeypatch.setattr(f"datastore.{module}.AVX512", avx512)
    fast = load_model(tiny_model(), LoadOptions(dtype="float32"), torch.device("cpu")).model
    plain = transformers.AutoModelForCausalLM.from_pretrained(tiny_model())
    ids = torch.arange(30 * lines).view(lines, 30) % 100

    with torch.inference_mode():
        torch.testing.assert_close(fast(ids).logits, plain(ids).logits, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_compiled_blocks_give_the_same_keys(tiny_model, device, capsys, monkeypatch):
    monkeypatch.setattr("datastore.speedups.PACKED_PARAMETERS", 0)  # the layers that a GPU gets
    loaded = load_model(tiny_model(), LoadOptions(dtype="float32"), torch.device(device))
    windowing = Windowing(32, 16)
    span = Span.of(text_tokens(np.array(loaded.tokenizer(TEXTS[0]).input_ids), windowing))
    extractor = KeyExtractor(loaded.model, find_layer(loaded.model, None), windowing)

    extractor.compile(span)

    assert "without compiling" not in capsys.readouterr().err
    assert_same_keys(extractor.keys(span).cpu().numpy(), text_rows(tiny_model(), TEXTS[:1], 32, 16)[0])


@pytest.mark.parametrize("weight", [1e6, float("nan")])
def test_a_key_that_is_not_finite_is_never_stored(build, tiny_model, tmp_path, weight):
    model, _ = load(tiny_model())
    model.transformer.h[1].ln_2.weight.data[5] = weight
    model.save_pretrained(folder := shutil.copytree(tiny_model(), tmp_path / "model"))

    with pytest.raises(UserError, match="NaN, infinite or too large"):
        build(TEXTS, folder)

    assert not list((tmp_path / "store/shards").iterdir())


def test_a_layer_by_path(build, tiny_model):
    model, tokenizer = load(tiny_model())
    ids = torch.tensor([tokenizer(TEXTS[1]).input_ids])

    keys, _ = build(TEXTS[1:2], tiny_model(), layer="transformer.h.1")

    assert_same_keys(keys, model(ids, output_hidden_states=True).hidden_states[1][0, :-1].detach().numpy())


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("bert", {}, "masked language model"),
        ("gpt2", {"layer": "nowhere"}, "no module nowhere.*transformer.h.1.mlp"),
        ("gpt2", {"layer": "transformer.h.1.mlp.act"}, "no module .* with weights"),
        ("gpt2", {"layer": "transformer.h"}, "never ran"),
        ("gpt2", {"layer": "transformer.wte"}, "not one vector per token"),
        ("t5", {"layer": "encoder.block.1"}, "not one vector per token"),
        ("gpt2", {"context": 4096}, "above the limit.*128"),
        ("gpt2", {"context": None, "stride": 200}, "--stride 200 is above --context 128"),
    ],
)
def test_an_unusable_model_or_layer_is_refused_before_writing(
    build, tiny_model, tmp_path, family, options, message
):
    with pytest.raises(UserError, match=message):
        build(TEXTS, tiny_model(family), **options)

    assert not (tmp_path / "store").exists()


def test_pickled_weights_load_only_when_asked(build, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(load(tiny_model())[0].state_dict(), folder / "pytorch_model.bin")

    with pytest.raises(UserError, match="--allow-pickle"):
        build(TEXTS, folder)
    assert_same_keys(build(TEXTS, folder, allow_pickle=True)[0], text_rows(tiny_model(), TEXTS, 32, 16)[0])


def test_a_models_own_code_is_not_run_unasked(build, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    Path(folder, "config.json").write_text(
        json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}})
    )
    Path(folder, "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")

    with pytest.raises(UserError, match="--trust-remote-code"):
        build(TEXTS, folder)
    assert not (tmp_path / "ran").exists()
