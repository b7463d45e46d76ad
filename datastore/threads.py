"""Work in threads, a bounded way ahead of whoever uses the results."""

from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor


def ahead[Item, Result](
    work: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Generator[Result]:
    """Like map, with up to `threads` results in the making. Closing it cancels those not yet begun."""
    with ThreadPoolExecutor(threads) as pool:
        yield from pool.map(work, items, buffersize=threads)
