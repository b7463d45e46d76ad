"""How researchers' scripts run a model: padded batches in corpus order, through a full pass with labels."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers

from datastore.config import Precision
from datastore.corpus.config import CorpusOptions
from datastore.corpus.encode import Encoder, opening_token
from datastore.corpus.sources import find_sources
from datastore.hardware import resolve_dtype
from datastore.hook import find_layer
from datastore.windows import SOURCE, Span, Windowing

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
# Emulated bfloat16 would take hours.
HAS_BFLOAT16 = resolve_dtype("auto", DEVICE) == torch.bfloat16
DTYPES: tuple[Precision, ...] = ("float32", "bfloat16") if HAS_BFLOAT16 else ("float32",)


def now() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


class UsualModel:
    """Its corpus is tokenised and cut into windows beforehand, which is not timed."""

    def __init__(self, name: str, corpus: str, reading: CorpusOptions) -> None:
        self.pairs = transformers.AutoConfig.from_pretrained(name).is_encoder_decoder
        kind = transformers.AutoModelForSeq2SeqLM if self.pairs else transformers.AutoModelForCausalLM
        self.model = kind.from_pretrained(name, dtype=torch.float32).to(DEVICE).eval()
        self.model.get_submodule(find_layer(self.model, None)).register_forward_pre_hook(self._catch)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        windowing = Windowing(1024, 512, None if self.pairs else opening_token(tokenizer), self.pairs)
        encoder = Encoder(tokenizer, windowing, reading, self.model.config.vocab_size)
        self.span = Span.of(next(encoder.encode(find_sources([corpus], reading), reading.max_tokens)).tokens)

    def _catch(self, _: object, args: tuple[torch.Tensor, ...]) -> None:
        self.keys = args[0]

    def batches(self, size: int) -> Iterator[dict[str, torch.Tensor]]:
        windows = [self._window(piece) for piece in self.span.split(1)]
        for start in range(0, len(windows), size):
            ids, labels = (
                torch.nn.utils.rnn.pad_sequence(list(side), True, -100).to(DEVICE)
                for side in zip(*windows[start : start + size], strict=True)
            )
            yield {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long(), "labels": labels}

    def _window(self, piece: Span) -> tuple[torch.Tensor, torch.Tensor]:
        ids = torch.tensor(piece.tokens["id"].tolist())
        if self.pairs:
            return ids[piece.tokens["flags"] & SOURCE != 0], ids[piece.positions]
        labels = torch.full_like(ids, -100)
        labels[piece.positions] = ids[piece.positions]
        return ids, labels

    @torch.no_grad()
    def rate(self, size: int, dtype: str, seconds: float, use: Callable[..., Any]) -> float:
        """Rows per second over about `seconds`, after a first batch. use(keys, values, logits, kept)."""
        rows, began = 0, None
        for batch in self.batches(size):
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=dtype == "bfloat16"):
                logits = self.model(**batch).logits
            shift = int(not self.pairs)
            labels = batch["labels"][:, shift:]
            kept, length = labels != -100, labels.shape[1]
            use(self.keys[:, :length][kept], labels[kept], logits[:, :length], kept)
            rows += int(kept.sum()) if began else 0
            began = began or now()
            if now() - began > seconds:
                break
        assert began is not None
        return rows / (now() - began)
