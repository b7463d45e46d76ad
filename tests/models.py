"""Tiny random models with a real tokenizer, and text for them."""

import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

_WORDS = """the a cat dog bird river stone cloud sees finds carries follows under over near quickly slowly
green small ancient and but while north south winter morning"""
WORDS = _WORDS.split()
PAD, BOS, EOS = 0, 1, 2
WIDTH, LIMIT = 32, 128

_DECODER = {
    "hidden_size": WIDTH,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": LIMIT,
    "initializer_range": 0.2,
}
_GROUPED = _DECODER | {"num_key_value_heads": 2, "head_dim": 8}
_BART = {
    "d_model": WIDTH,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
    "max_position_embeddings": LIMIT,
    "decoder_start_token_id": EOS,
    "init_std": 0.2,
}
CAUSAL = {
    "gpt2": {"n_embd": WIDTH, "n_layer": 2, "n_head": 4, "n_positions": LIMIT, "initializer_range": 0.2},
    "llama": _GROUPED,
    "qwen3": _GROUPED,
    "mistral": _GROUPED | {"sliding_window": 12},
    "gemma": _GROUPED,
    "gemma2": _GROUPED | {"final_logit_softcapping": 2.0},
    "gpt_neox": _DECODER,
    "opt": _DECODER | {"ffn_dim": 48, "word_embed_proj_dim": 16, "init_std": 0.2},
    "phi": _DECODER,
    "bloom": {"hidden_size": WIDTH, "n_layer": 2, "n_head": 4, "initializer_range": 0.2},
}
ENCODER_DECODER = {
    "t5": {"d_model": WIDTH, "d_kv": 8, "d_ff": 48, "num_layers": 2, "decoder_start_token_id": PAD},
    "bart": _BART,
    "marian": _BART,
}
MASKED = {"bert": _DECODER}


def sentences(count, seed=0, words=(3, 20)):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(*words))) + "." for _ in range(count)]


def tiny_tokenizer(template="$A"):
    """Byte-level BPE, so that it takes any text. `template` adds special tokens, as in '<s> $A'."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<pad>", "<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(sentences(200), trainer)
    specials = [("<s>", BOS), ("</s>", EOS)]
    tokenizer.post_processor = processors.TemplateProcessing(single=template, special_tokens=specials)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )


def save_tiny_model(folder, family, bos, seed):
    tokenizer = tiny_tokenizer(("<s> " if bos else "") + ("$A </s>" if family in ENCODER_DECODER else "$A"))
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=len(tokenizer),
        pad_token_id=PAD,
        bos_token_id=BOS,
        eos_token_id=EOS,
        **(CAUSAL | ENCODER_DECODER | MASKED)[family],
    )
    kind = "CausalLM" if family in CAUSAL else "MaskedLM" if family in MASKED else "Seq2SeqLM"
    torch.manual_seed(seed)
    getattr(transformers, f"AutoModelFor{kind}").from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
