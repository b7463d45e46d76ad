"""What /metrics reports."""

import time

from prometheus_client import Counter, Gauge, Histogram
from starlette.types import ASGIApp, Message, Receive, Scope, Send

REQUESTS = Counter("knn_requests", "Requests answered.", ["route", "status"])
SECONDS = Histogram("knn_request_seconds", "Time to the end of the answer.", ["route"])
HELD = Gauge("knn_requests_held", "Requests that are running or waiting for the model.")
GENERATING = Gauge("knn_generating", "Completions being generated.")
GENERATED = Counter("knn_generated_tokens", "Tokens generated.")
SCORED = Counter("knn_scored_tokens", "Tokens scored.")
BATCH = Histogram("knn_batch_size", "Completions in each forward pass.", buckets=(1, 2, 4, 8, 16, 32, 64))
ROWS = Gauge("knn_store_rows", "Rows being served.", ["store"])


class Measured:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, status = time.perf_counter(), 500

        async def send_noted(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self.app(scope, receive, send_noted)
        finally:
            route = getattr(scope.get("route"), "path", "other")  # never the path, which clients choose
            REQUESTS.labels(route, status).inc()
            SECONDS.labels(route).observe(time.perf_counter() - began)
