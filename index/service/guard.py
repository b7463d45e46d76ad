"""Who may ask, and how much: Host, Origin, token and size are checked before any route runs."""

import ipaddress
import secrets
import socket
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from index.config import parse_bytes
from index.service.config import ServeOptions
from index.service.errors import Refusal

_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


class Guard:
    def __init__(self, app: ASGIApp, options: ServeOptions, on_loopback: bool) -> None:
        self.app, self.options, self.on_loopback = app, options, on_loopback
        self.allowed = {name.lower() for name in options.allow_host}
        self.names = self.allowed | {"localhost", options.host.lower()}
        if not on_loopback:
            self.names.add(socket.gethostname().lower())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        headers, path = Headers(scope=scope), scope["path"]
        try:
            self._check_place(headers)
            # The page holds no data, and must load in order to ask for the token.
            if not (path in ("/", "/health") or path.startswith("/page/")):
                self._check_token(headers)
            limit = self.options.max_upload_size if path == "/v1/jobs" else self.options.max_request_size
            receive = _limited(receive, headers, limit)
        except Refusal as refusal:
            await refusal.response()(scope, receive, send_guarded)
        else:
            await self.app(scope, receive, send_guarded)

    def _check_place(self, headers: Headers) -> None:
        """Another site's page could call from its own origin, or point its name here (DNS rebinding)."""
        host, origin = headers.get("host", ""), headers.get("origin")
        if not self._is_ours(_host_name(f"//{host}")):
            raise Refusal(403, f"This server is not called {host!r}. Start it with --allow-host NAME.")
        same = origin is None or origin.lower() in (f"http://{host.lower()}", f"https://{host.lower()}")
        if not (same or _host_name(origin or "") in self.allowed):
            raise Refusal(403, f"Pages from {origin!r} may not call this server. Use its own page.")

    def _is_ours(self, name: str) -> bool:
        try:
            return name in self.names or ipaddress.ip_address(name).is_loopback or not self.on_loopback
        except ValueError:
            return False

    def _check_token(self, headers: Headers) -> None:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        token = self.options.token
        if token and not (
            scheme.lower() == "bearer" and secrets.compare_digest(given.encode(), token.encode())
        ):
            message = "The token is missing or wrong. Send the header 'Authorization: Bearer TOKEN'."
            raise Refusal(401, message, "invalid_api_key")


def _host_name(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _limited(receive: Receive, headers: Headers, limit: str) -> Receive:
    """A `receive` that refuses a body past the limit, whether or not its length was declared."""
    room = parse_bytes(limit)
    refusal = Refusal(413, f"The request is larger than this server's limit of {limit}. Send it in parts.")
    if int(headers.get("content-length", 0)) > room:
        raise refusal

    async def counted() -> Message:
        nonlocal room
        message = await receive()
        room -= len(message.get("body", b""))
        if room < 0:
            raise refusal
        return message

    return counted
