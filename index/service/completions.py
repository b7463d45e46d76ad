"""From a completion or chat request to the choices that the worker generates."""

from collections.abc import Generator
from typing import Any, NamedTuple

import numpy as np

from datastore.errors import UserError
from datastore.windows import text_tokens
from index.lm.generate import require_room, room_after
from index.service.batch import require_cache
from index.service.choice import Choice, Delta, Token
from index.service.errors import Refusal
from index.service.explain import require_known, require_size, score_tokens
from index.service.schemas import MOST_CHOICES, ChatRequest, CompletionRequest
from index.service.spelling import Speller
from index.service.stores import Retrieval, Served
from index.service.worker import Ticket, Work

DEFAULT_TOKENS = 16
DEFAULT_CHAT_TOKENS = 512


class Accepted(NamedTuple):
    """Sent first, once a request is known to be good. Deltas follow until every choice has finished."""

    choices: int
    prompt_tokens: int


def complete(
    request: CompletionRequest | ChatRequest, retrieval: Retrieval, most_tokens: int, ticket: Ticket
) -> Work:
    served = retrieval.served
    if isinstance(request, ChatRequest):
        prompts, echo, usual = [_chat_prompt(request, served)], False, DEFAULT_CHAT_TOKENS
        top = request.top_logprobs if request.logprobs else None
        asked = request.max_tokens if request.max_completion_tokens is None else request.max_completion_tokens
    else:
        prompts, echo, usual = _prompts(request, served), request.echo, DEFAULT_TOKENS
        top, asked = request.logprobs, request.max_tokens
    require_known(list(request.logit_bias), served, "logit_bias")
    prompt_tokens = sum(map(len, prompts))
    require_size(prompt_tokens * request.n, most_tokens)
    lengths = [_length(prompt, asked, usual, served) for prompt in prompts]
    require_size((prompt_tokens + sum(lengths)) * request.n, most_tokens)
    ticket.send(Accepted(len(prompts) * request.n, prompt_tokens))
    echoes = (yield from _echoes(prompts, retrieval, top)) if echo else [[] for _ in prompts]
    for place, (prompt, length, echoed) in enumerate(zip(prompts, lengths, echoes, strict=True)):
        text = "".join(token.text for token in echoed)
        for number in range(place * request.n, (place + 1) * request.n):
            if echoed or not length:
                ticket.send(Delta(number, text, echoed, None if length else "length", is_echo=True))
            if length:
                yield Choice(number, prompt, length, retrieval, request, top, ticket.send, len(text))


def _prompts(request: CompletionRequest, served: Served) -> list[list[int]]:
    given = request.prompt
    several: list[Any] = (
        given if isinstance(given, list) and given and not isinstance(given[0], int) else [given]
    )
    if len(several) * request.n > MOST_CHOICES:
        raise Refusal(413, f"The request asks for more than {MOST_CHOICES} choices. Send it in parts.")
    if request.echo and served.settings.windowing.encoder_decoder:
        raise UserError("An encoder-decoder does not predict its prompt. Leave out echo, or use /v1/score.")
    prompts = [
        served.encode(one) if isinstance(one, str) else require_known(one, served, "prompt")
        for one in several
    ]
    if not all(prompts):
        raise Refusal(400, "A prompt has no tokens. Give one or more.", param="prompt")
    return prompts


def _chat_prompt(request: ChatRequest, served: Served) -> list[int]:
    tokenizer = served.loaded.tokenizer
    if not tokenizer.chat_template:
        raise UserError(f"The model of {served.name} has no chat template. Use /v1/completions.")
    messages = [
        {
            "role": m.role,
            "content": m.content if isinstance(m.content, str) else "".join(p.text for p in m.content),
        }
        for m in request.messages
    ]
    try:
        ids: list[int] = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False
        )
    except Exception as error:  # a template may raise anything
        raise UserError(f"The model's chat template refuses these messages: {error}. Mend them.") from error
    if not ids:
        raise UserError("The model's chat template makes nothing of these messages. Check their roles.")
    return served.loaded.readable(ids)


def _length(prompt: list[int], asked: int | None, usual: int, served: Served) -> int:
    """How many tokens to generate at most."""
    if asked == 0:
        return 0
    require_cache(served.loaded.model)
    room = room_after(served.loaded, prompt)
    # Attention takes memory by the square of the length, whether or not a model has a limit of its own.
    if room is None and len(prompt) > (context := served.settings.windowing.context):
        message = f"The prompt has {len(prompt):,} tokens, and this store reads {context:,}. Shorten it."
        raise Refusal(400, message, "context_length_exceeded", "prompt")
    try:
        require_room(served.loaded, prompt, asked or 1, "max_tokens")
    except UserError as error:
        raise Refusal(400, str(error), "context_length_exceeded", "max_tokens") from None
    return asked or min(usual, room or usual)


def _echoes(
    prompts: list[list[int]], retrieval: Retrieval, top: int | None
) -> Generator[None, None, list[list[Token]]]:
    """Each prompt's tokens. If `top` is given they are scored, all prompts together."""
    served = retrieval.served
    laid_out = [text_tokens(np.array(prompt), served.settings.windowing) for prompt in prompts]
    rows = iter([] if top is None else (yield from score_tokens(np.concatenate(laid_out), retrieval, top)))
    echoes = []
    for prompt in prompts:
        speller, tokens, offset = Speller(served.loaded.tokenizer, specials=True), [], 0
        for place, token in enumerate(prompt):
            row = next(rows, None) if place else None
            rivals = row and [(speller.peek(other), value) for other, value in row.top]
            is_opening = not place and token == served.settings.windowing.bos
            text = "" if is_opening else speller.add(token, last=place == len(prompt) - 1)
            tokens.append(Token(text, offset, row.knn if row else None, rivals))
            offset += len(text)
        echoes.append(tokens)
        yield None
    return echoes
