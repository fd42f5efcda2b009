"""Work on rows that threads share, with the results in order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Row = TypeVar("Row")
Value = TypeVar("Value")

_AHEAD_PER_THREAD = 4


def in_order(work: Callable[[Row], Value], rows: Iterable[Row], threads: int) -> Iterator[Value]:
    """`map` on threads, with only a few results waiting in memory. The caller reads `rows`."""
    if threads == 1:
        yield from map(work, rows)
        return
    pending: deque[Future[Value]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for row in rows:
            pending.append(pool.submit(work, row))
            if len(pending) > _AHEAD_PER_THREAD * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
