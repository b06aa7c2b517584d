"""A task is a pure function from batches to batches. It returns its counters by yielding them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

import pyarrow as pa

from shortlist.columnar.arrays import Batches

T_co = TypeVar("T_co", covariant=True)


@dataclass
class TaskCounters:
    """A task's side output. The engine sums the counters of all tasks."""

    counts: Any = field(default_factory=Counter)  # A Counter, whose values may also be sums of floats.
    attachments: list[Any] = field(default_factory=list)  # Small results that are not counts.

    def add(self, other: "TaskCounters") -> None:
        self.counts.update(other.counts)
        self.attachments += other.attachments

    def get_counts_by_name(self, topic: str) -> dict[str, int]:
        """Return the non-zero counts whose key is (`topic`, name), by name."""
        pairs = ((key, count) for key, count in self.counts.items() if isinstance(key, tuple) and count)
        return dict(sorted((key[1], count) for key, count in pairs if key[0] == topic))


TaskOutputs = Iterator[pa.RecordBatch | TaskCounters]
Task = Callable[[Batches], Iterable[pa.RecordBatch | TaskCounters]]


class Shared(Protocol[T_co]):
    """A large read-only object that tasks access without copying it."""

    def get(self) -> T_co: ...

    def release(self) -> None:
        """Free the object. No task may call `get` afterwards."""


@dataclass(frozen=True)
class InProcessShared(Generic[T_co]):
    """A `Shared` value that needs no file: the tasks run in this process, or it is pickled with them."""

    value: T_co

    def get(self) -> T_co:
        return self.value

    def release(self) -> None:
        pass


@dataclass(frozen=True)
class MapBatches:
    """The task that applies a function to every batch."""

    function: Callable[[pa.RecordBatch], pa.RecordBatch]

    def __call__(self, batches: Batches) -> Batches:
        return map(self.function, batches)


def run_chain(tasks: Iterable[Task], batches: Batches, counters: TaskCounters) -> Batches:
    """Pipe each task's non-empty batches to the next, and add the tasks' counters to `counters`."""

    def extract_batches(results: Iterable[pa.RecordBatch | TaskCounters]) -> Batches:
        for result in results:
            if isinstance(result, TaskCounters):
                counters.add(result)
            elif len(result):
                yield result

    batches = extract_batches(batches)
    for task in tasks:
        batches = extract_batches(task(batches))
    return batches
