"""The `Engine` protocol. An engine moves batches, and knows nothing of their meaning."""

from contextlib import AbstractContextManager
from datetime import date, datetime
from typing import Any, NamedTuple, Protocol, TypeVar

from shortlist.dataflow.frame import Frame, FrameFactory
from shortlist.dataflow.table import Table
from shortlist.dataflow.tasks import Shared
from shortlist.storage.locations import Location

T = TypeVar("T")
Partition = tuple[str, date]  # A partition column and its value.


class Resources(NamedTuple):
    cores: int
    threads: int  # Available to the driver.
    index_bytes: float  # The maximum size of an unsharded index.
    index_limit: str  # The origin of `index_bytes`, for error messages.
    collect_bytes: float  # The maximum size of any other table that is collected on the driver.
    shard_bytes: float


class Engine(FrameFactory, Protocol):
    name: str

    @property
    def resources(self) -> Resources: ...

    def resolve_location(self, address: str) -> Location: ...

    def open_delta(self, location: Location, version: int, label: str) -> Table: ...

    def open_catalog_table(self, address: str, as_of: datetime | None, label: str) -> Table: ...

    def require_delta(self, table: Location) -> None:
        """Raise if the engine cannot write a Delta table at `table`."""

    def commit_delta(self, rows: Frame, table: Location, partition: Partition | None, metadata: str) -> None:
        """Replace the Delta table's rows in one commit, or only `partition`, whose column `rows` lacks."""

    def persist(self, frame: Frame) -> Frame:
        """Cache the rows until the `resource_scope` ends. A lost partition is recomputed."""

    def share(self, value: T) -> Shared[T]: ...

    def resource_scope(self) -> AbstractContextManager[None]:
        """On exit, release everything that was shared or persisted, except by `retain_shared`."""

    def retain_shared(self, shared: Shared[Any], referent: object) -> None:
        """Release `shared` only when `referent` is garbage collected."""

    def get_task_progress(self) -> tuple[int, int]:
        """Return the completed and total task counts of the active stages."""
