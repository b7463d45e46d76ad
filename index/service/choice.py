"""One completion as it grows: which token comes next, what text that adds, and when it ends."""

import random
from collections import Counter
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from datastore.model import LoadedModel
from index.lm.generate import end_tokens
from index.service.schemas import GenerationRequest
from index.service.spelling import Speller
from index.service.stores import Retrieval

# JSON has no infinity. OpenAI's API writes it so too.
IMPOSSIBLE = -9999.0
GREEDY_BELOW = 1e-5
Finish = Literal["stop", "length"]


class Token(NamedTuple):
    text: str
    offset: int
    """Where its text starts in the choice's."""
    log_prob: float | None = None
    top: list[tuple[str, float]] | None = None
    """The likeliest tokens in its place, best first."""
    source: tuple[int, str] | None = None
    """The row and document that it was taken from, if it owes more to the store than to the model."""


class Delta(NamedTuple):
    """What a choice has gained since it last spoke."""

    number: int
    text: str
    tokens: list[Token]
    finish: Finish | None = None
    is_echo: bool = False


class Choice:
    def __init__(
        self,
        number: int,
        prompt: list[int],
        max_tokens: int,
        retrieval: Retrieval,
        request: GenerationRequest,
        top: int | None,
        send: Callable[[Delta], None],
        offset: int = 0,
    ) -> None:
        """`top`: how many alternatives to report with each token. `offset`: the length of an echo."""
        self.number, self.prompt, self.retrieval, self.finished = number, prompt, retrieval, False
        self._max_tokens, self._request, self._top, self._send = max_tokens, request, top, send
        loaded = retrieval.served.loaded
        self.read = _decoder_start(loaded) if loaded.model.config.is_encoder_decoder else list(prompt)
        """All that the decoder is given."""
        self._speller = Speller(loaded.tokenizer, self.read)
        self._ends, self._bias = end_tokens(loaded), request.logit_bias | _banned(loaded)
        self._stops = [
            stop for stop in ([request.stop] if isinstance(request.stop, str) else request.stop) if stop
        ]
        self._random = random.Random(None if request.seed is None else f"{request.seed} {number % request.n}")
        self._counts: Counter[int] = Counter()
        self._offset, self._unsent_text, self._unsent = offset, "", list[Token]()

    def pick(self, log_probs: Tensor) -> int:
        """The next token, from (vocabulary,) log-probabilities."""
        request, shifts = self._request, dict(self._bias)
        if request.presence_penalty or request.frequency_penalty:
            for token, count in self._counts.items():
                penalty = request.presence_penalty + request.frequency_penalty * count
                shifts[token] = shifts.get(token, 0) - penalty
        if shifts:
            places = torch.tensor(list(shifts), device=log_probs.device)
            log_probs = log_probs.index_add(0, places, log_probs.new_tensor(list(shifts.values())))
        if request.temperature < GREEDY_BELOW:
            return int(log_probs.max(0).indices)
        return sample(log_probs, request.temperature, request.top_p, self._random.random())

    def accept(self, token: int, log_probs: Tensor, source: tuple[int, str] | None) -> None:
        self.read.append(token)
        self._counts[token] += 1
        finish: Finish | None = "length" if self._counts.total() == self._max_tokens else None
        finish = "stop" if token in self._ends else finish
        log_prob = top = None
        if self._top is not None:
            log_prob = max(float(log_probs[token]), IMPOSSIBLE)
            top = [
                (self._speller.peek(other), value)
                for other, value in likeliest(log_probs[None], self._top)[0]
            ]
        text = self._speller.peek() if token in self._ends else self._speller.add(token, bool(finish))
        self._unsent.append(Token(text, self._offset, log_prob, top, source))
        self._offset += len(text)
        self._speak(text, finish)

    def _speak(self, gained: str, finish: Finish | None) -> None:
        text = self._unsent_text + gained
        if found := [place for stop in self._stops if (place := text.find(stop)) >= 0]:
            text, finish = text[: min(found)], "stop"
        self._unsent_text, self.finished = text, finish is not None
        # Text that may be the start of a stop string waits, with its tokens, until that is known.
        if finish or (self._request.stream and text and not any(_may_start(text, s) for s in self._stops)):
            self._send(Delta(self.number, text, self._unsent, finish))
            self._unsent_text, self._unsent = "", []


def sample(log_probs: Tensor, temperature: float, top_p: float, draw: float) -> int:
    """The token at `draw`, from [0, 1), along the cumulated (vocabulary,) distribution."""
    chances = torch.softmax(log_probs.clamp(min=-1e30) / temperature, 0).double()
    if top_p < 1:
        ranked, order = chances.sort(descending=True, stable=True)
        chances[order[1:][ranked.cumsum(0)[:-1] >= top_p]] = 0
    totals = chances.cumsum(0)
    return int(torch.searchsorted(totals, draw * totals[-1], right=True))


def likeliest(log_probs: Tensor, count: int) -> list[list[tuple[int, float]]]:
    """The best tokens and log-probabilities of each of (n, vocabulary) rows."""
    values, tokens = log_probs.topk(min(count, log_probs.shape[1]))
    rows = zip(tokens.tolist(), values.clamp(min=IMPOSSIBLE).tolist(), strict=True)
    return [list(zip(*row, strict=True)) for row in rows]


def _may_start(text: str, stop: str) -> bool:
    return any(text.endswith(stop[:length]) for length in range(1, len(stop)))


def _decoder_start(loaded: LoadedModel) -> list[int]:
    config = loaded.model.generation_config
    return [
        token for token in (config.decoder_start_token_id, config.forced_bos_token_id) if token is not None
    ]


def _banned(loaded: LoadedModel) -> dict[int, float]:
    """Tokens that the model's own settings forbid, such as Marian's padding."""
    config = loaded.model.generation_config
    words = [word[0] for word in config.bad_words_ids or [] if len(word) == 1]
    return dict.fromkeys([*words, *(config.suppress_tokens or [])], -torch.inf)
