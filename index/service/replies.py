"""Choices in the shapes of OpenAI's API, whole or streamed."""

import itertools
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

import orjson
from fastapi import Response
from fastapi.responses import StreamingResponse

from index.service.choice import Delta, Token
from index.service.completions import Accepted
from index.service.errors import as_refusal
from index.service.schemas import ChatRequest, CompletionRequest
from index.service.worker import AsyncTicket

Json = dict[str, Any]


class Reply:
    def __init__(
        self, request: CompletionRequest | ChatRequest, model: str, accepted: Accepted, ticket: AsyncTicket
    ) -> None:
        self._request, self._accepted, self._ticket = request, accepted, ticket
        self._is_chat, self._generated = isinstance(request, ChatRequest), 0
        chat_kind = "chat.completion.chunk" if request.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_kind if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    async def response(self) -> Response:
        if self._request.stream:
            return StreamingResponse(self._events(), media_type="text/event-stream")
        deltas = sorted([delta async for delta in self._deltas()], key=lambda delta: delta.number)
        choices = [
            self._choice(_joined(list(own))) for _, own in itertools.groupby(deltas, lambda d: d.number)
        ]
        body = self._head | {"choices": choices, "usage": self._usage()}
        return Response(orjson.dumps(body), media_type="application/json")

    async def _events(self) -> AsyncIterator[bytes]:
        try:
            if self._is_chat:
                for number in range(self._accepted.choices):
                    opening = {"delta": {"role": "assistant", "content": ""}}
                    yield _event(self._head | {"choices": [self._choice(Delta(number, "", [])) | opening]})
            async for delta in self._deltas():
                yield _event(self._head | {"choices": [self._choice(delta)]})
        except Exception as error:  # the status has been sent
            yield _event(as_refusal(error).body())
            return
        if self._request.stream_options.include_usage:
            yield _event(self._head | {"choices": [], "usage": self._usage()})
        yield b"data: [DONE]\n\n"

    async def _deltas(self) -> AsyncIterator[Delta]:
        unfinished = self._accepted.choices
        while unfinished:
            delta: Delta = await self._ticket.receive()
            unfinished -= delta.finish is not None
            self._generated += 0 if delta.is_echo else len(delta.tokens)
            yield delta

    def _choice(self, delta: Delta) -> Json:
        request = self._request
        choice: Json = {"index": delta.number, "finish_reason": delta.finish, "citations": _citations(delta)}
        if isinstance(request, CompletionRequest):
            logprobs = None if request.logprobs is None else _completion_logprobs(delta.tokens)
            return choice | {"text": delta.text, "logprobs": logprobs}
        choice["logprobs"] = (
            {"content": list(map(_chat_logprobs, delta.tokens))} if request.logprobs else None
        )
        if request.stream:
            return choice | {"delta": {"content": delta.text}}
        return choice | {"message": {"role": "assistant", "content": delta.text}}

    def _usage(self) -> Json:
        read, made = self._accepted.prompt_tokens, self._generated
        return {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}


def _event(body: Json) -> bytes:
    return b"data: " + orjson.dumps(body) + b"\n\n"


def _joined(deltas: list[Delta]) -> Delta:
    tokens = [token for delta in deltas for token in delta.tokens]
    return deltas[-1]._replace(text="".join(delta.text for delta in deltas), tokens=tokens)


def _completion_logprobs(tokens: list[Token]) -> Json:
    def rivals(token: Token) -> Json | None:
        if token.top is None:
            return None
        best: Json = {}
        for text, log_prob in [*token.top, (token.text, token.log_prob)]:
            best.setdefault(text, log_prob)  # parts of characters are all spelled alike
        return best

    return {
        "tokens": [token.text for token in tokens],
        "token_logprobs": [token.log_prob for token in tokens],
        "top_logprobs": list(map(rivals, tokens)),
        "text_offset": [token.offset for token in tokens],
    }


def _chat_logprobs(token: Token) -> Json:
    def entry(text: str, log_prob: float | None) -> Json:
        return {"token": text, "logprob": log_prob, "bytes": list(text.encode())}

    return entry(token.text, token.log_prob) | {"top_logprobs": [entry(*rival) for rival in token.top or []]}


def _citations(delta: Delta) -> list[Json]:
    """Each run of characters that was taken from one document, with the row of its first token."""
    citations: list[Json] = []
    limit = (delta.tokens[0].offset if delta.tokens else 0) + len(delta.text)  # a stop string is cut off
    for token in delta.tokens:
        end = min(token.offset + len(token.text), limit)
        if token.source and token.offset < end:
            row, document = token.source
            if not citations or (citations[-1]["document"], citations[-1]["end"]) != (document, token.offset):
                citations.append({"document": document, "row": row, "start": token.offset})
            citations[-1]["end"] = end
    return citations
