"""Recommending from tables. Each call raises `InputError` at once for invalid inputs."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from shortlist.api.calls import CALLS, Call
from shortlist.api.frames import AnyTable, convert_rows, get_library
from shortlist.workflows import commands, indexes, recommendations
from shortlist.workflows.delivery import SearchResult
from shortlist.workflows.indexes import BuiltIndex, IndexHandle
from shortlist.workflows.job import Job

T = TypeVar("T")


def recommend(users: AnyTable, items: AnyTable, **options: Any) -> Any:
    """Every user's best items.

    Parameters
    ----------
    users, items
        Tables or paths, each with an id column and a vector column.
    **options
        The options of `shortlist run`, such as `k`, `recall`, `metric`, `exclude` and `output`.

    Returns
    -------
    A table of the same type as `users`, with `user_id` and `recommendations`, best first. With `output`, the
    lists are published, and the result is the run's summary.

    Examples
    --------
    >>> import pyarrow as pa, shortlist
    >>> users = pa.table({"user_id": ["ann"], "vector": [[1.0, 0.0]]})
    >>> items = pa.table({"item_id": [7, 8], "vector": [[2.0, 1.0], [3.0, 0.0]]})
    >>> shortlist.recommend(users, items, k=1).to_pylist()
    [{'user_id': 'ann', 'recommendations': [{'item_id': 8, 'score': 3.0}]}]
    """
    keywords = {"users": users, "items": items, **options}
    result = CALLS["recommend"].run_workflow(recommendations.build_and_recommend, keywords)
    return _convert_result(result, get_library(users))


@dataclass(frozen=True)
class Run:
    """The result of `Index.run`. The lists are in `table`, which is None if they were published."""

    table: Any
    _get_summary: Callable[[], dict[str, Any]]

    def summary(self) -> dict[str, Any]:
        """What `--summary` writes: counts, the recall that was measured, and what was chosen and why."""
        return self._get_summary()


class Index:
    """Items in buckets, ready to be searched many times. Make one with `build` or `load`.

    Examples
    --------
    >>> import pyarrow as pa, shortlist
    >>> items = pa.table({"item_id": [7, 8], "vector": [[2.0, 1.0], [3.0, 0.0]], "in_stock": [True, False]})
    >>> users = pa.table({"user_id": ["ann"], "vector": [[1.0, 0.0]]})
    >>> index = shortlist.Index.build(items)
    >>> index.recommend(users, item_filter="in_stock")["recommendations"].to_pylist()
    [[{'item_id': 7, 'score': 2.0}]]
    """

    def __init__(self, handle: IndexHandle, library: str | None = None) -> None:
        self._handle = replace(handle, index=replace(handle.index, shared_shards={}))
        self._library = library  # Of the table that `similar_items` returns.

    @classmethod
    def build(cls, items: AnyTable, **options: Any) -> "Index":
        """Index `items`, with the options of `shortlist build-index`. `users` tune the buckets."""

        def build(job: Job, parsed: commands.BuildIndex) -> IndexHandle:
            return _materialize_index(indexes.build_index(job, parsed))

        return cls(CALLS["Index.build"].run_workflow(build, {"items": items, **options}), get_library(items))

    @classmethod
    def load(
        cls, spark: Any = None, path: str | os.PathLike[str] | None = None, version: int | None = None
    ) -> "Index":
        """Open a saved index: its newest version, unless another is named.

        `Index.load(path)` opens it in this process, and `Index.load(spark, path)` on a Spark session.
        """
        if isinstance(spark, str | os.PathLike):
            return cls.load(None, spark, version if path is None else path)  # type: ignore[arg-type]
        if path is None:
            raise TypeError("Index.load needs the path of an index.")
        keywords = {"index": path, "index_version": version}
        return cls(CALLS["Index.load"].run_workflow(indexes.load_index, keywords, spark, is_lazy=True))

    def save(self, path: str | os.PathLike[str], **options: Any) -> int:
        """Store this as the next version of the index at `path`, and return its number.

        It is rejected if its item count is below the newest version's by more than the fraction `max_shrink`.
        """
        return self._run_workflow(CALLS["Index.save"], indexes.save_index, {"index": path, **options})

    def update(self, items: AnyTable, **options: Any) -> "Index":
        """A new index of `items`, the whole catalogue, that keeps this one's buckets while they still fit."""

        def update(job: Job, parsed: commands.UpdateIndex, handle: IndexHandle) -> IndexHandle:
            return _materialize_index(indexes.update_index(job, parsed, handle.bind_engine(job.engine)))

        handle = self._run_workflow(CALLS["Index.update"], update, {"items": items, **options})
        return Index(handle, get_library(items))

    def run(self, users: AnyTable, **options: Any) -> Run:
        """Search, and return the lists as `.table` together with their `.summary()`.

        The options are those of `shortlist recommend`. `items` is the item table, for the columns that
        rules name. With `output`, the lists are published instead.
        """
        rows, get_summary = self._search(users, options)
        return Run(None if rows is None else convert_rows(rows, get_library(users)), get_summary)

    def recommend(self, users: AnyTable, **options: Any) -> Any:
        """Every user's best items: the table of `run`, or with `output`, its summary."""
        return _convert_result(self._search(users, options), get_library(users))

    def explain(self, users: AnyTable, **options: Any) -> dict[str, Any]:
        """The plan, its recall, its estimated cost and `output_schema`. Publishes nothing."""
        return self._run_workflow(
            CALLS["Index.explain"], recommendations.explain, {"users": users, **options}
        )

    def similar_items(self, **options: Any) -> Any:
        """Every item's best other items, under the index's metric: `item_id` and `recommendations`.

        The table has the type that the index was built from; Arrow, if it was loaded without Spark. With
        `output`, the lists are published, and the result is the run's summary.
        """
        result = self._run_workflow(CALLS["Index.similar_items"], recommendations.find_similar_items, options)
        return _convert_result(result, None if self._library == "pyarrow" else self._library)

    def __repr__(self) -> str:
        index = self._handle.index
        return (
            f"<Index of {index.metadata.item_count:,} items: dimension {index.format.dimension}, "
            f"{index.partitioner.space.metric} metric, {index.partitioner.buckets} buckets>"
        )

    def _search(self, users: AnyTable, options: Mapping[str, Any]) -> SearchResult:
        return self._run_workflow(CALLS["Index.run"], recommendations.recommend, {"users": users, **options})

    def _run_workflow(self, call: Call, workflow: Callable[..., T], keywords: Mapping[str, Any]) -> T:
        session = getattr(self._handle.index.engine, "spark", None)
        return call.run_workflow(partial(workflow, handle=self._handle), keywords, session)


def _materialize_index(built: BuiltIndex) -> IndexHandle:
    return IndexHandle(built.index.materialize(), built.items)


def _convert_result(result: SearchResult, library: str | None) -> Any:
    return result.get_summary() if result.rows is None else convert_rows(result.rows, library)
