"""The one thread that runs models and tokenizers. It takes turns between generating and all other work."""

import asyncio
import logging
import queue
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from fastapi import HTTPException

from datastore.errors import UserError
from index.service import metrics
from index.service.batch import Batch, kind_of
from index.service.choice import Choice

# Work is a generator. It yields None to let others have a turn, or a choice to have it generated.
Work = Iterator[Choice | None]


class Ticket:
    """A request's line to the worker. Once it is closed, its work stops at the next turn."""

    def __init__(self, send: Callable[[Any], None]) -> None:
        self.send, self.closed = send, False

    def fail(self, error: Exception) -> None:
        self.closed = True
        self.send(error)


class AsyncTicket(Ticket):
    def __init__(self) -> None:
        loop = asyncio.get_running_loop()
        self._inbox: asyncio.Queue[Any] = asyncio.Queue()

        def send(item: Any) -> None:
            with suppress(RuntimeError):  # the server has shut down
                loop.call_soon_threadsafe(self._inbox.put_nowait, item)

        super().__init__(send)

    async def receive(self) -> Any:
        return _unless_error(await self._inbox.get())


class Worker:
    def __init__(self, max_batch: int) -> None:
        self._max_batch = max_batch
        self._arrivals: queue.SimpleQueue[tuple[Work, Ticket]] = queue.SimpleQueue()
        self._chores: deque[tuple[Work, Ticket]] = deque()
        self._waiting: deque[Choice] = deque()
        self._tickets: dict[Choice, Ticket] = {}
        self._batches: list[Batch] = []

    def submit(self, work: Work, ticket: Ticket) -> None:
        self._arrivals.put((work, ticket))

    def call(self, function: Callable[[], Any]) -> Any:
        """Run a function between two turns, and wait for it."""
        results: queue.SimpleQueue[Any] = queue.SimpleQueue()

        def work() -> Work:
            results.put(function())
            yield None

        self.submit(work(), Ticket(results.put))
        return _unless_error(results.get())

    def turn(self, patience: float) -> None:
        """Start what has arrived, do a slice of one other piece of work, and make one step of each batch."""
        with suppress(queue.Empty):
            self._work_on(*self._arrivals.get(timeout=0 if self._chores or self._tickets else patience))
            for _ in range(self._arrivals.qsize()):
                self._work_on(*self._arrivals.get())
        if self._chores:
            self._work_on(*self._chores.popleft())
        self._generate()

    def _work_on(self, work: Work, ticket: Ticket) -> None:
        if ticket.closed:
            return
        with _failing([ticket]):
            for choice in work:
                if choice is None:
                    self._chores.append((work, ticket))
                    return
                self._tickets[choice] = ticket
                self._waiting.append(choice)

    @torch.inference_mode()
    def _generate(self) -> None:
        self._forget_finished()
        if starting := self._next_to_start():
            batch = Batch(starting)
            with _failing([self._tickets[choice] for choice in starting]):
                batch.step()
                self._add(batch)
            self._forget_finished()
        for batch in self._batches:
            with _failing([self._tickets[choice] for choice in batch.choices]):
                batch.step()
        metrics.GENERATING.set(self._running())

    def _add(self, batch: Batch) -> None:
        host = next((old for old in self._batches if old.can_join and old.kind == batch.kind), None)
        if host:
            with _failing([self._tickets[choice] for choice in host.choices + batch.choices]):
                host.join(batch)
        else:
            self._batches.append(batch)

    def _forget_finished(self) -> None:
        for choice, ticket in self._tickets.items():
            choice.finished |= ticket.closed
        for batch in self._batches:
            with _failing([self._tickets[choice] for choice in batch.choices]):
                batch.drop_finished()
        self._tickets = {choice: ticket for choice, ticket in self._tickets.items() if not choice.finished}
        self._waiting = deque(choice for choice in self._waiting if not choice.finished)
        self._batches = [batch for batch in self._batches if batch.choices]

    def _next_to_start(self) -> list[Choice]:
        """The first in line, as many as there is room for and one forward pass can read."""
        chosen: list[Choice] = []
        longest, room = 0, self._max_batch - self._running()
        while self._waiting and len(chosen) < room:
            choice = self._waiting[0]
            longest = max(longest, len(choice.prompt))
            budget = choice.retrieval.served.augmented.scorer.extractor.batch_tokens
            if chosen and (kind_of(choice) != kind_of(chosen[0]) or (len(chosen) + 1) * longest > budget):
                break
            chosen.append(self._waiting.popleft())
        return chosen

    def _running(self) -> int:
        return sum(len(batch.choices) for batch in self._batches)


@contextmanager
def _failing(tickets: list[Ticket]) -> Iterator[None]:
    """An error ends the requests that it touched, and never the worker."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, UserError | HTTPException):
            logging.getLogger(__name__).exception("A request failed.")
        for ticket in set(tickets):
            ticket.fail(error)


def _unless_error(item: Any) -> Any:
    if isinstance(item, Exception):
        raise item
    return item
