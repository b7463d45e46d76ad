"""Resolve options against a model into a store's settings, and refuse ones that differ from a store's."""

from dataclasses import asdict
from typing import Any

from datastore.config import KeyOptions, check_windows
from datastore.corpus.encode import opening_token
from datastore.errors import UserError
from datastore.hook import find_layer
from datastore.keys import KeyExtractor
from datastore.manifest import Settings
from datastore.model import LoadedModel
from datastore.windows import Windowing

DEFAULT_CONTEXT = 1024


def context_limit(model: Any) -> int | None:
    config = model.config.get_text_config(decoder=True)
    limits = (
        getattr(config, name, None) for name in ("max_position_embeddings", "n_positions", "max_seq_len")
    )
    return next((limit for limit in limits if limit and limit > 0), None)


def resolve_settings(loaded: LoadedModel, options: KeyOptions) -> Settings:
    model, limit = loaded.model, context_limit(loaded.model)
    context = options.context or min(DEFAULT_CONTEXT, limit or DEFAULT_CONTEXT)
    if limit and context > limit:
        raise UserError(f"--context {context} is above the limit of {loaded.name}. Give at most {limit}.")
    stride = options.stride or context // 2
    check_windows(context, stride)
    pairs = bool(model.config.is_encoder_decoder)
    bos = None if pairs or loaded.tokenizer is None else opening_token(loaded.tokenizer)
    windowing = Windowing(context, stride, bos, pairs)
    layer = find_layer(model, options.layer)
    return Settings(
        model=loaded.name,
        fingerprint=loaded.fingerprint,
        layer=layer,
        dimension=KeyExtractor(model, layer, windowing).dimension,
        dtype=str(model.dtype).removeprefix("torch."),
        windowing=windowing,
    )


def check_same_settings(stored: Settings, given: Settings) -> None:
    stored.check_model(given.model, given.fingerprint)
    before, now = ({"layer": s.layer, "dtype": s.dtype} | asdict(s.windowing) for s in (stored, given))
    if changes := changed_options(before, now):
        raise UserError(f"The store was built with other options: {changes}. Give the same, or a new --out.")


def changed_options(before: dict[str, Any], now: dict[str, Any]) -> str:
    names = [name for name in before | now if before.get(name) != now.get(name)]
    return ", ".join(
        f"--{name.replace('_', '-')} was {before.get(name)}, now {now.get(name)}" for name in names
    )
