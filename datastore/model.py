"""Load a model and its tokenizer safely, and say which weights they are."""

import inspect
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
import xxhash

from datastore.config import LoadOptions, Location
from datastore.errors import UserError
from datastore.hardware import resolve_dtype, reuse_freed_memory
from datastore.manifest import MODEL_FILES, Fingerprint
from datastore.speedups import use_fast_layers
from datastore.storage import Folder

# What transformers' messages mention, and our remedy for it.
_REMEDIES = {
    "trust_remote_code": "It needs to run its own Python code: pass --trust-remote-code if you trust it.",
    "model.safetensors": "If its weights are a pickle (.bin) file and you trust it, pass --allow-pickle.",
}


@dataclass(frozen=True)
class LoadedModel:
    name: str
    model: Any
    tokenizer: Any
    fingerprint: Fingerprint

    @classmethod
    def named(cls, name: str, model: Any, tokenizer: Any) -> LoadedModel:
        """A folder is named by its full path, so that a store finds its model from anywhere."""
        name = str(Path(name).resolve()) if Path(name).exists() else name
        vocabulary = None if tokenizer is None else _hash_vocabulary(tokenizer)
        return cls(name, model, tokenizer, replace(fingerprint(model), vocabulary=vocabulary))

    @property
    def vocabulary_size(self) -> int:
        return int(self.model.get_input_embeddings().weight.shape[0])

    def readable(self, ids: list[int]) -> list[int]:
        """Refuse a token that was added to the tokenizer alone. On a GPU it would fail later calls too."""
        if (largest := max(ids, default=0)) >= self.vocabulary_size:
            token = self.tokenizer.convert_ids_to_tokens(largest)
            raise UserError(f"The text holds the token {token!r}, which the model lacks. Remove it.")
        return ids


def load_model(location: Location, options: LoadOptions, device: torch.device) -> LoadedModel:
    """Our own copy of a model, ready for inference on `device`."""
    name = os.fspath(location)
    with _explained(name):
        adapter = transformers.utils.find_adapter_config_file(name)
        base = _adapter_base(name) if adapter else name
        model = _load_weights(base, options, device)
        own_tokenizer = not adapter or transformers.utils.has_file(name, "tokenizer_config.json")
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            name if own_tokenizer else base, trust_remote_code=options.trust_remote_code
        )
        if adapter:
            model = _add_adapter(model, name, options)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{name} has no tokenizer files. Save its tokenizer into the same folder.")
    model.eval().requires_grad_(False)
    loaded = LoadedModel.named(name, model, tokenizer)
    use_fast_layers(model)
    if device.type == "cpu":
        reuse_freed_memory()
    return loaded


@contextmanager
def _explained(name: str) -> Iterator[None]:
    """Load quietly, and turn the many ways that it can fail into one error."""
    logging = transformers.utils.logging
    logging.disable_progress_bar()
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    except UserError:
        raise
    except torch.OutOfMemoryError as error:
        raise UserError(f"{name} does not fit on one GPU. Pass --device-map auto.") from error
    except Exception as error:  # the hub, safetensors and each config class raise their own
        cause = str(error).strip().partition("\n")[0]
        remedies = (remedy for sign, remedy in _REMEDIES.items() if sign in str(error))
        remedy = next(remedies, "Check the name or folder, or pass --model with its new place.")
        raise UserError(f"Cannot load the model {name}: {cause} {remedy}") from error
    finally:
        logging.set_verbosity(verbosity)


def _load_weights(name: str, options: LoadOptions, device: torch.device) -> Any:
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=options.trust_remote_code)
    decodes = config.is_encoder_decoder or getattr(config, "is_decoder", False)
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not decodes:
        raise UserError(
            f"{name} is a masked language model: its keys would see the tokens they should predict. "
            "Give a causal or encoder-decoder model."
        )
    kind = (
        transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    )
    model, report = kind.from_pretrained(
        name,
        dtype=resolve_dtype(options.dtype, device),
        device_map=options.device_map or (device if device.type != "cpu" else None),
        trust_remote_code=options.trust_remote_code,
        use_safetensors=None if options.allow_pickle else True,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        raise UserError(
            f"{name} lacks weights ({', '.join(missing[:3])}), which would be filled at random. "
            "Give a whole language model, saved with its head."
        )
    return model


def _adapter_base(name: str) -> str:
    if not transformers.utils.is_peft_available():
        raise UserError(f"{name} is a PEFT adapter. Install the peft extra: pip install '.[peft]'.")
    import peft

    config = peft.PeftConfig.from_pretrained(name)
    if config.is_prompt_learning:
        raise UserError(f"{name} adds virtual tokens, which no row can stand for. Give a LoRA-style adapter.")
    return str(config.base_model_name_or_path)


def _add_adapter(model: Any, name: str, options: LoadOptions) -> Any:
    import peft

    if not (options.allow_pickle or transformers.utils.has_file(name, "adapter_model.safetensors")):
        raise OSError("It has no adapter_model.safetensors.")
    return unwrap(peft.PeftModel.from_pretrained(model, name))


def unwrap(model: Any) -> Any:
    """The transformers model inside DistributedDataParallel, torch.compile or PEFT."""
    return next(module for module in model.modules() if isinstance(module, transformers.PreTrainedModel))


def require_eval_mode(model: Any) -> None:
    if model.training:
        raise UserError(
            "The model is in training mode, where dropout changes its keys. Call model.eval() first."
        )


def call_arguments(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a forward pass, all by name."""
    return (
        dict(zip(inspect.signature(model.forward).parameters, args, strict=False)) | kwargs
        if args
        else kwargs
    )


def fingerprint(model: Any) -> Fingerprint:
    """Hash the weights, in no particular order and without names, which wrappers change."""
    from accelerate.utils import align_module_device

    loaded = {parameter.dtype for parameter in model.parameters()}
    # Weights loaded in one half precision no longer tell how the originals round to the other.
    rivals = {"bfloat16": torch.float16, "float16": torch.bfloat16}
    roundings = [name for name, rival in rivals.items() if rival not in loaded]
    digests: dict[str, set[bytes]] = {name: set() for name in ["signs", *roundings]}
    for module in model.modules():
        if next(module.parameters(recurse=False), None) is not None:
            with align_module_device(module):  # fetches weights that a device map keeps on disk
                for parameter in module.parameters(recurse=False):
                    for name, digest in _hash_tensor(parameter.detach(), roundings).items():
                        digests[name].add(digest)
    hashes = {name: xxhash.xxh3_128_hexdigest(b"".join(sorted(found))) for name, found in digests.items()}
    return Fingerprint(hashes.pop("signs"), hashes)


def _hash_tensor(weights: torch.Tensor, roundings: list[str]) -> dict[str, bytes]:
    hashes = {name: xxhash.xxh3_128() for name in ["signs", *roundings]}
    for piece in weights.reshape(-1).split(1 << 20):
        for name in roundings or ["bfloat16"]:
            bits = piece.to(getattr(torch, name)).view(torch.int16).cpu().numpy()
            if name in hashes:
                hashes[name].update(bits.data)
        hashes["signs"].update(np.packbits(bits < 0).data)
    return {name: digest.digest() for name, digest in hashes.items()}


def _hash_vocabulary(tokenizer: Any) -> str:
    """Tokens added after the tokenizer's own, such as a pad token, do not count."""
    return xxhash.xxh3_128_hexdigest(
        json.dumps(tokenizer.convert_ids_to_tokens(list(range(tokenizer.vocab_size)))).encode()
    )


def save_model_files(folder: Folder, model: Any, tokenizer: Any) -> None:
    """Keep the config and tokenizer in the store, so that its values can be read without the model."""
    with tempfile.TemporaryDirectory() as scratch:
        model.config.save_pretrained(scratch)
        if tokenizer is not None:
            tokenizer.save_pretrained(scratch)
        for file in sorted(Path(scratch).rglob("*")):
            if file.is_file():
                folder.write(f"{MODEL_FILES}/{file.relative_to(scratch)}", file.read_bytes())
