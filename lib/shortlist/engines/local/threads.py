"""Reads a table's partitions concurrently, and processes their batches on a fixed number of threads."""

import queue
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, TypeVar

import pyarrow as pa

from shortlist.columnar.arrays import Batches

T = TypeVar("T")
PartitionReader = Callable[[], Batches]
Position = tuple[int, int]  # The index of a partition, and of a batch within it.


def map_concurrently(
    partitions: Sequence[PartitionReader], function: Callable[[pa.RecordBatch], T], thread_count: int
) -> Generator[tuple[Position, T], None, None]:
    """Yield `function` of each batch, in completion order. Only a few batches per thread are in memory.

    A thread reads one batch and releases the partition before it calls `function`. A single partition
    therefore keeps every thread busy, and several are also read in parallel.
    """
    idle_readers: queue.LifoQueue[Any] = queue.LifoQueue()
    results: queue.Queue[Any] = queue.Queue(thread_count)  # Each thread's last entry is None.
    stopped = threading.Event()
    unfinished = threading.Semaphore(max(len(partitions) - 1, 0))  # Acquiring fails for the last partition.

    def read_partition(index: int) -> Iterator[tuple[Position, pa.RecordBatch]]:
        for batch_index, batch in enumerate(partitions[index]()):
            yield (index, batch_index), batch

    def stop_workers() -> None:
        stopped.set()
        for _ in range(thread_count):
            idle_readers.put(None)

    def run_worker() -> None:
        try:
            while (reader := idle_readers.get()) is not None and not stopped.is_set():
                if (entry := next(reader, None)) is not None:
                    idle_readers.put(reader)
                    results.put((entry[0], function(entry[1])))
                elif not unfinished.acquire(blocking=False):
                    stop_workers()
        except BaseException as error:
            stop_workers()
            results.put(error)
        results.put(None)

    for index in reversed(range(len(partitions))):
        idle_readers.put(read_partition(index))
    running_count = thread_count if partitions else 0
    for _ in range(running_count):
        threading.Thread(target=run_worker, daemon=True).start()
    try:
        while running_count:
            result = results.get()
            if isinstance(result, BaseException):
                raise result
            if result is None:
                running_count -= 1
            else:
                yield result
    finally:  # No thread may still be writing when the caller cleans up.
        stop_workers()
        while running_count:
            running_count -= results.get() is None
