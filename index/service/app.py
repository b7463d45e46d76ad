"""The routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import prometheus_client
from fastapi import APIRouter, Depends, FastAPI, Form, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from datastore.errors import UserError
from index.service import explain, metrics, schemas
from index.service.completions import complete
from index.service.errors import Refusal, as_refusal
from index.service.guard import Guard
from index.service.job import Job
from index.service.jobs import Jobs
from index.service.replies import Reply
from index.service.stores import Served, Stores
from index.service.uploads import Upload
from index.service.worker import AsyncTicket, Work, Worker

PAGE = Path(__file__).with_name("page")
_STREAMS: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}


def create_app(stores: Stores, worker: Worker, jobs: Jobs, on_loopback: bool) -> FastAPI:
    app = FastAPI(
        title="knn-lm",
        version=version("knn-datastore"),
        docs_url=None,  # both load scripts from elsewhere
        redoc_url=None,
        responses={"4XX": {"model": schemas.Error}},
    )
    token = [Depends(HTTPBearer(auto_error=False))] if stores.options.token else []  # Guard checks it
    for router in (_store_routes(stores, jobs), _model_routes(stores, worker), _job_routes(jobs)):
        app.include_router(router, dependencies=token)
    for kind in (HTTPException, RequestValidationError, UserError, Exception):
        app.add_exception_handler(kind, _answer_error)
    app.add_middleware(Guard, options=stores.options, on_loopback=on_loopback)
    app.add_middleware(metrics.Measured)
    app.mount("/page", StaticFiles(directory=PAGE))

    @app.get("/", include_in_schema=False)
    async def page() -> FileResponse:
        return FileResponse(PAGE / "index.html")

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    return app


async def _answer_error(_: Request, error: Exception) -> Response:
    return as_refusal(error).response()


def _store_routes(stores: Stores, jobs: Jobs) -> APIRouter:
    router, started = APIRouter(), int(time.time())

    def describe(served: Served) -> dict[str, Any]:
        return {
            "id": served.name,
            "object": "model",
            "created": started,
            "owned_by": "knn-lm",
            "base_model": served.settings.model,
            "rows": served.augmented.store.rows,
            "context": served.settings.windowing.context,
            "encoder_decoder": served.settings.windowing.encoder_decoder,
            "chat": bool(served.loaded.tokenizer.chat_template),
        }

    @router.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        """One for each store. `new_store_models` are those that an upload may build a new store with."""
        return {
            "object": "list",
            "data": list(map(describe, stores.served.values())),
            "uploads": jobs.enabled,
            "new_store_models": list(stores.models) if jobs.enabled and not stores.is_single else [],
        }

    @router.get("/v1/models/{name}")
    async def get_model(name: str) -> dict[str, Any]:
        return describe(stores.find(name))

    @router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def get_metrics() -> Response:
        return Response(prometheus_client.generate_latest(), media_type=prometheus_client.CONTENT_TYPE_LATEST)

    return router


def _model_routes(stores: Stores, worker: Worker) -> APIRouter:
    router, held = APIRouter(), set[AsyncTicket]()
    metrics.HELD.set_function(lambda: len(held))

    async def place_in_queue(request: Request) -> AsyncIterator[AsyncTicket]:
        """A ticket that lasts until the answer is sent, or the client leaves."""
        if len(held) >= stores.options.max_queue:
            raise Refusal(429, "The server's queue is full. Try again shortly.", "queue_full")
        ticket = AsyncTicket()

        async def watch() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            ticket.fail(Refusal(499, "The client left."))

        held.add(ticket)
        watcher = asyncio.create_task(watch())
        try:
            yield ticket
        finally:
            ticket.closed = True
            watcher.cancel()
            held.remove(ticket)

    Queued = Annotated[AsyncTicket, Depends(place_in_queue)]

    async def ask(work: Callable[..., Work], body: schemas.StoreRequest, ticket: AsyncTicket) -> Any:
        worker.submit(work(body, stores.retrieval(body), stores.options.max_request_tokens, ticket), ticket)
        return await ticket.receive()

    async def reply(body: schemas.CompletionRequest | schemas.ChatRequest, ticket: AsyncTicket) -> Response:
        name = stores.find(body.model).name
        return await Reply(body, name, await ask(complete, body, ticket), ticket).response()

    @router.post("/v1/completions", responses=_STREAMS)
    async def create_completion(body: schemas.CompletionRequest, ticket: Queued) -> Response:
        """As OpenAI's. Each choice also has `citations`: the text that was taken from the store."""
        return await reply(body, ticket)

    @router.post("/v1/chat/completions", responses=_STREAMS)
    async def create_chat_completion(body: schemas.ChatRequest, ticket: Queued) -> Response:
        """As OpenAI's, for models with a chat template."""
        return await reply(body, ticket)

    @router.post("/v1/score", response_model=schemas.Score)
    async def score(body: schemas.ScoreRequest, ticket: Queued) -> Any:
        """Each token's log-probability without and with the store."""
        return await ask(explain.score, body, ticket)

    @router.post("/v1/neighbors", response_model=schemas.Neighbors)
    async def neighbors(body: schemas.NeighborsRequest, ticket: Queued) -> Any:
        """The rows nearest to the end of a text, and what they make of its next token."""
        return await ask(explain.neighbors, body, ticket)

    return router


def _job_routes(jobs: Jobs) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/jobs", status_code=202)
    def create_job(upload: Annotated[Upload, Form(media_type="multipart/form-data")]) -> Job:
        """Build a new store from the files, or append them to a served one, then index it and serve it."""
        return jobs.add(upload)

    @router.get("/v1/jobs")
    def list_jobs() -> dict[str, list[Job]]:
        return {"data": jobs.all()}

    @router.get("/v1/jobs/{name}")
    def get_job(name: str) -> Job:
        return jobs.find(name)

    @router.post("/v1/jobs/{name}/cancel")
    def cancel_job(name: str) -> Job:
        """Leave the store as it was. An append can be cancelled until its indexing starts."""
        return jobs.cancel(name)

    return router
