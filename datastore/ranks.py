"""The processes that share a job: under torchrun or accelerate, or alone."""

import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from datastore.errors import UserError

# Ranks wait this long for the main one to tokenise or train. A dead rank is noticed without it.
PATIENCE = timedelta(days=7)


class Ranks:
    """This process's place among them. Methods that exchange data must be called by every rank."""

    def __init__(self, alone: bool = False) -> None:
        self.index, self.count = 0, 1
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        if not alone and "WORLD_SIZE" in os.environ:
            from accelerate import PartialState

            threads = torch.get_num_threads()
            state = PartialState(cpu=self.device.type == "cpu", timeout=PATIENCE)
            torch.set_num_threads(threads)
            self.index, self.count, self.device = state.process_index, state.num_processes, state.device
            if self.count != int(os.environ["WORLD_SIZE"]):
                raise UserError("WORLD_SIZE is set, but no process group formed. Unset it, or use torchrun.")
        self.is_main = self.index == 0

    def share[T](self, items: Sequence[T]) -> Sequence[T]:
        return items[self.index :: self.count]

    def from_main[T](self, compute: Callable[[], T]) -> T:
        """Compute on the main rank alone, and give every rank the result."""
        if self.count == 1:
            return compute()
        try:
            box: list[Any] = [compute() if self.is_main else None]
        except UserError as error:
            box = [error]
        _exchange(dist.broadcast_object_list, box)
        if isinstance(box[0], UserError):
            raise box[0]
        result: T = box[0]
        return result

    def gather[T](self, item: T) -> list[T]:
        """Every rank's item on the main rank, and an empty list on the others."""
        if self.count == 1:
            return [item]
        items: list[Any] = [None] * self.count
        _exchange(dist.gather_object, item, items if self.is_main else None)
        return items if self.is_main else []

    def scatter[T](self, items: list[T]) -> T:
        """This rank's item of the main rank's list."""
        if self.count == 1:
            return items[0]
        box: list[Any] = [None]
        _exchange(dist.scatter_object_list, box, items if self.is_main else None)
        result: T = box[0]
        return result

    def swap(self, rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        """Send each rank the next `sent[rank]` rows, and join the `received[rank]` that come from each."""
        if self.count == 1:
            return rows
        result = rows.new_empty((sum(received), *rows.shape[1:]))
        _exchange(dist.all_to_all_single, result, rows.contiguous(), received, sent)
        return result

    def numbers(self, own: int) -> list[int]:
        """Every rank's number, on every rank."""
        ones = [1] * self.count
        return self.swap(torch.full((self.count,), own, device=self.device), ones, ones).tolist()


def _exchange(collective: Callable[..., object], *args: Any) -> None:
    try:
        collective(*args)
        if dist.get_backend() == "nccl":  # it only queues a send, which would die with this process
            torch.cuda.synchronize()
    except RuntimeError as error:
        raise UserError(
            f"Lost contact with another rank, whose own log has the cause ({str(error)[:200]}). "
            "Rerun the command to resume."
        ) from error
