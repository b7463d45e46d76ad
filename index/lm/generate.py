"""knn-lm generate, and the batched generation that translation uses."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from datastore.corpus.encode import opening_token
from datastore.errors import UserError
from datastore.model import LoadedModel
from datastore.ranks import Ranks
from datastore.reader import Store
from datastore.settings import context_limit
from index.lm.augmented import Augmented
from index.lm.config import GenerateOptions
from index.lm.model import KnnLM
from index.lm.scoring import open_stored, stored_reading

# A checkpoint's own decoding settings are for its task, and would hide what the store does.
_PLAIN_DECODING = {
    "do_sample": False,
    "temperature": 1.0,
    "repetition_penalty": 1.0,
    "length_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "max_length": None,
    "num_return_sequences": 1,
    "return_dict_in_generate": False,
}


@dataclass(frozen=True)
class Generated:
    text: str
    """What follows the prompt."""
    tokens: int
    tokens_per_second: float

    def __str__(self) -> str:
        return self.text


def generate(options: GenerateOptions) -> Generated:
    """Continue a prompt with the store's help."""
    store, device = Store(options.store), Ranks(alone=True).device
    loaded, searcher = open_stored(store, options, options, device)
    prompt = encode_prompt(loaded, options.prompt, source_prefix(store))
    require_room(loaded, prompt, options.max_new_tokens, "--max-new-tokens")
    sampling = {"do_sample": True, "top_k": 0, "top_p": options.top_p} if options.sample else {}
    with KnnLM(loaded.model, Augmented(loaded.model, searcher, options)), torch.random.fork_rng():
        torch.manual_seed(options.seed)
        began = time.perf_counter()
        [ids] = continue_prompts(
            loaded, [prompt], options.max_new_tokens, num_beams=options.beams, **sampling
        )
    return Generated(decode_after(loaded, prompt, ids), len(ids), len(ids) / (time.perf_counter() - began))


def source_prefix(store: Store) -> str:
    """What an encoder-decoder's store put before each source."""
    return stored_reading(store).source_prefix if store.settings.windowing.encoder_decoder else ""


def encode_prompt(loaded: LoadedModel, text: str, prefix: str = "") -> list[int]:
    """A prompt's tokens, as a document or source that opens with it has them in a store."""
    text = prefix + text.removeprefix(prefix)
    if loaded.model.config.is_encoder_decoder:
        return loaded.readable(loaded.tokenizer(text, verbose=False).input_ids)
    ids = loaded.readable(loaded.tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
    opening = opening_token(loaded.tokenizer)
    if opening is None and not ids:
        opening = loaded.tokenizer.bos_token_id
    if opening is None and not ids:
        raise UserError("The prompt is empty, and this model has no token to start from. Give some text.")
    return ids if opening is None else [opening, *ids]


def room_after(loaded: LoadedModel, prompt: Sequence[int]) -> int | None:
    """How many tokens the model can generate after a prompt, if it has a limit."""
    limit = context_limit(loaded.model)
    if limit and loaded.model.config.is_encoder_decoder:
        return limit - 1 if len(prompt) <= limit else 0
    return limit and limit - len(prompt)


def require_room(loaded: LoadedModel, prompt: Sequence[int], tokens: int, option: str) -> None:
    if (room := room_after(loaded, prompt)) is not None and tokens > room:
        raise UserError(
            f"The prompt has {len(prompt):,} tokens, which leaves the model room for {max(room, 0):,} more. "
            f"Shorten it, or lower {option}."
        )


def end_tokens(loaded: LoadedModel) -> set[int]:
    ends = loaded.model.generation_config.eos_token_id
    return {loaded.tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None}


def decode_after(loaded: LoadedModel, prompt: list[int], ids: list[int]) -> str:
    """The text that `ids` add. Decoded alone, they would lose a leading space to some tokenizers."""
    tail = [] if loaded.model.config.is_encoder_decoder else prompt[-8:]
    before, whole = (loaded.tokenizer.decode(part, skip_special_tokens=True) for part in (tail, tail + ids))
    text: str = whole[len(before) :]
    return text


@torch.inference_mode()
def continue_prompts(
    loaded: LoadedModel, prompts: Sequence[list[int]], max_new_tokens: int, **settings: Any
) -> list[list[int]]:
    """The tokens after each prompt, through the end-of-text token. Greedy by default."""
    model, pairs, stops = loaded.model, loaded.model.config.is_encoder_decoder, end_tokens(loaded)
    padded = torch.nn.utils.rnn.pad_sequence(
        list(map(torch.tensor, prompts)),
        batch_first=True,
        padding_value=-1,
        padding_side="right" if pairs else "left",
    ).to(model.device)
    pad = loaded.tokenizer.pad_token_id
    sequences = model.generate(
        padded.clamp(min=0),
        attention_mask=(padded >= 0).long(),
        max_new_tokens=max_new_tokens,
        eos_token_id=sorted(stops) or None,
        pad_token_id=min(stops, default=0) if pad is None else pad,
        **_PLAIN_DECODING | settings,
    )
    new = sequences[:, 1 if pairs else padded.shape[1] :].tolist()
    return [ids[: next((n + 1 for n, token in enumerate(ids) if token in stops), None)] for ids in new]
