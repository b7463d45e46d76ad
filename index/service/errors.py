"""Errors as OpenAI's clients expect them."""

import json
from typing import Any

from fastapi import HTTPException, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException as AnyHTTPException

from datastore.errors import UserError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Refusal(HTTPException):
    """A request that is turned down. The message gives the cause, then the remedy."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(status, message, _HEADERS.get(status))
        self.code, self.param = code, param

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status_code, "invalid_request_error")
        return {"error": {"message": self.detail, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        return Response(json.dumps(self.body()), self.status_code, self.headers, "application/json")


def as_refusal(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case AnyHTTPException():
            refusal = Refusal(error.status_code, error.detail)
            refusal.headers = error.headers
            return refusal
        case RequestValidationError():
            problem = error.errors()[0]
            place = [str(part) for part in problem["loc"][1:]] if problem["type"] != "json_invalid" else []
            param = place[0] if place else None
            return Refusal(400, f"{param or 'The body'}: {problem['msg']}. See /openapi.json.", param=param)
        case UserError():
            return Refusal(400, str(error))
    return Refusal(500, "The server failed. Its log has the cause.")
