"""The `Frame` protocol: a lazy collection of Arrow batches."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol, Self

import pyarrow as pa

from shortlist.columnar.arrays import Batches
from shortlist.dataflow.tasks import Task, TaskCounters
from shortlist.errors import InputError
from shortlist.storage.filesets import FileSet
from shortlist.storage.locations import Location

ErrorFactory = Callable[[str], InputError]  # Creates the error for a failed condition from its cause.
SplitReader = Callable[[], Batches]  # Reads one row group or file in any process. It can be pickled.
JoinType = Literal["inner", "left", "semi"]


class FrameProfile(NamedTuple):
    row_count: int
    sample: pa.Table  # The rows with the lowest key hashes, in any order, excluding null keys.
    duplicates: pa.Table  # The key and `count` of at least the five lowest duplicated keys.
    duplicate_count: int  # The number of duplicated keys.


class Frame(Protocol):
    """Lazy rows, which each action recomputes. Column types are portable."""

    @property
    def schema(self) -> pa.Schema: ...

    def select(self, columns: Mapping[str, str]) -> Self:
        """`columns` maps each output name to its source column."""

    def where(self, condition: str, error_factory: ErrorFactory) -> Self:
        """Filter by a Spark SQL condition."""

    def map(self, task: Task, schema: pa.Schema, has_counters: bool = False) -> Self:
        """With `has_counters`, the task's counters reach the action, even through `union` and `shuffle`."""

    def join(self, other: Self, key: str, how: JoinType, small: bool = False) -> Self:
        """`small` declares that `other` fits in memory."""

    def group_by(self, key: str) -> Self:
        """Return one row per non-null key. The other columns become lists, aligned with each other."""

    def union(self, other: Self) -> Self:
        """A column that one frame lacks is null in its rows, or empty if it is a list column."""

    def shuffle(self, partition_count: int, by: Sequence[str], numbered: bool = False) -> Self:
        """Partition by `by[0]`, and sort each partition by all of `by`. Requires Spark.

        With `numbered`, `by[0]` is a partition index, from 0 to `partition_count` - 1.
        """

    def repartition(self, partition_count: int, key: str) -> Self:
        """Distribute the rows by the hash of `key`, so that a single input partition uses all cores."""

    def list_splits(self, columns: Sequence[str]) -> Sequence[SplitReader] | None:
        """Return readers of `columns`, if the rows are unmodified files that every process can open."""

    def count(self) -> int: ...

    def head(self, row_count: int) -> pa.Table: ...

    def stream(self, size_bytes: float = 0) -> Batches:
        """Yield all rows on the driver, in any order. `size_bytes` estimates their total size."""

    def compute_profile(self, sample_size: int, key: str) -> FrameProfile: ...

    def run(self) -> TaskCounters:
        """Compute and discard every row."""

    def write(self, directory: Location, format: str) -> TaskCounters:
        """Write Parquet, JSON Lines or Delta to `directory`, which must not exist."""

    def materialize(self) -> tuple[Self, TaskCounters] | None:
        """Compute the rows exactly once, or return None if the engine cannot. Lost rows are an error."""


class FrameFactory(Protocol):
    """The part of `Engine` that `Table` needs."""

    def read_files(self, files: FileSet, columns: Sequence[str]) -> Frame: ...

    def create_frame(self, batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> Frame: ...


def collect_table(frame: Frame, size_bytes: float = 0) -> pa.Table:
    return pa.Table.from_batches(frame.stream(size_bytes), frame.schema)


def collect_splits(frame: Frame, *names: str) -> list[pa.Table]:
    """A table of the columns `names` for each of `frame.list_splits`, read without a job. Else no tables."""
    schema = pa.schema(map(frame.schema.field, names))
    return [pa.Table.from_batches(read_split(), schema) for read_split in frame.list_splits(names) or ()]


def keep_columns(frame: Frame, *names: str) -> Frame:
    return frame.select({name: name for name in names})


def get_joined_schema(left: pa.Schema, right: pa.Schema, key: str, how: JoinType) -> pa.Schema:
    return pa.schema([*left, *(field for field in right if how != "semi" and field.name != key)])


def get_grouped_schema(schema: pa.Schema, key: str) -> pa.Schema:
    lists = (field.with_type(pa.list_(field.type)) for field in schema if field.name != key)
    return pa.schema([schema.field(key), *lists])
