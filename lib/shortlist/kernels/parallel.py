"""Running kernels on several threads. Kernels release the GIL, so Python threads run them in parallel."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")

_VALUES_PER_BLOCK = 1 << 18  # 1 MiB of float32, which fits the CPU cache.
_MIN_BLOCK_ROWS = 1_024  # Amortises the overhead of a call.
_MAX_BLOCK_ROWS = 16_384


def split_row_blocks(row_count: int, width: int) -> list[slice]:
    """Split the rows of a (row_count, width) matrix into at least one cache-sized slice."""
    block_rows = min(max(_VALUES_PER_BLOCK // width, _MIN_BLOCK_ROWS), _MAX_BLOCK_ROWS)
    return [slice(start, start + block_rows) for start in range(0, max(row_count, 1), block_rows)]


def map_in_threads(function: Callable[[Task], Result], tasks: Iterable[Task], threads: int) -> list[Result]:
    """Return `function(task)` for each task, in order. With one thread or one task, no thread is started."""
    tasks = list(tasks)
    if min(threads, len(tasks)) <= 1:
        return [function(task) for task in tasks]
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, tasks))


def map_lazily(function: Callable[[Task], Result], tasks: Iterable[Task], threads: int) -> Iterator[Result]:
    """Yield `function(task)` for each task, in order. At most one task waits for a thread."""
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for task in tasks:
            pending.append(pool.submit(function, task))
            if len(pending) > threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
