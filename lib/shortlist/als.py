"""A drop-in for the four recommend methods of Spark's ``ALSModel``."""

from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from typing import Any

import pyarrow as pa
from pyspark.ml.recommendation import ALSModel
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import ArrayType, FloatType, IntegerType, StructType

from shortlist.api.calls import CALLS
from shortlist.api.index import Index
from shortlist.engines.spark.files.filesystems import resolve_location
from shortlist.engines.spark.frame import quote_column
from shortlist.engines.spark.internals import collect_arrow_batches, create_dataframe
from shortlist.errors import InputError
from shortlist.workflows.planning import run_concurrently

_REJECTED_OPTIONS = ("k", "exclude", "layout", "user_columns", "item_columns", "threads", "output")
# Up to these sizes, the driver searches in less time than Spark's jobs and Python workers take to start.
_MAX_DRIVER_VALUES = 16_000_000  # In the factors of one side.
_MAX_DRIVER_PAIRS = 2_500_000_000
_MAX_DRIVER_ENTRIES = 1_000_000  # In the result.


@dataclass
class _FactorTable:
    """The users or the items of a model: their (id, features) table, and the name of their id column."""

    factors: DataFrame
    column: str
    rank: int

    @cached_property
    def row_count(self) -> int:
        return self.factors.count()

    @cached_property
    def rows(self) -> pa.Table | DataFrame:
        """`factors`, collected on the driver if they are few."""
        if not 0 < self.row_count * self.rank <= _MAX_DRIVER_VALUES:
            return self.factors
        return pa.Table.from_batches(collect_arrow_batches(self.factors))

    @cached_property
    def index(self) -> Index:
        return Index.build(self.rows)

    def select_ids(self, frame: DataFrame, table: str, name: str) -> Column:
        fields = {field.name.lower(): field for field in frame.schema}
        if self.column.lower() not in fields:
            raise InputError(
                f"The model's ids are in {self.column!r}, but {table} has only {', '.join(frame.columns)}. "
                "Rename its id column to match."
            )
        return quote_column(fields[self.column.lower()].name).alias(name)


class ALSRecommender:
    """Answers as `model`, an ``ALSModel`` or the directory that one was saved to, with the same schemas.

    Search is exact unless `recall` is lowered. Other `options` are those of ``Index.recommend``. Each
    method also takes `exclude`, pairs never to return, under the model's own column names. Unlike in
    ALS, a user or item whose factors are all zero gets an empty list.
    """

    def __init__(self, model: ALSModel | str | PathLike[str], *, recall: float = 1, **options: Any) -> None:
        if rejected := [name for name in _REJECTED_OPTIONS if name in options]:
            raise InputError(
                f"ALSRecommender does not accept {rejected[0]!r}: its methods take k and exclude, run on "
                "Spark and return the model's schema. Use Index.recommend instead."
            )
        # Validates the options now. The methods supply the two tables.
        CALLS["Index.run"].parse_keywords(
            {"users": "users", "exclude": "exclude", "recall": recall, **options}
        )
        if not isinstance(model, ALSModel):
            model = _load_model(model)
        self._users = _FactorTable(model.userFactors, model.getUserCol(), model.rank)
        self._items = _FactorTable(model.itemFactors, model.getItemCol(), model.rank)
        self._options = {"recall": recall, **options}

    def recommendForAllUsers(self, numItems: int, *, exclude: DataFrame | None = None) -> DataFrame:
        return self._recommend(self._users, self._items, None, numItems, exclude)

    def recommendForAllItems(self, numUsers: int, *, exclude: DataFrame | None = None) -> DataFrame:
        return self._recommend(self._items, self._users, None, numUsers, exclude)

    def recommendForUserSubset(
        self, dataset: DataFrame, numItems: int, *, exclude: DataFrame | None = None
    ) -> DataFrame:
        """One row for each distinct user of `dataset` that the model knows."""
        return self._recommend(self._users, self._items, dataset, numItems, exclude)

    def recommendForItemSubset(
        self, dataset: DataFrame, numUsers: int, *, exclude: DataFrame | None = None
    ) -> DataFrame:
        """One row for each distinct item of `dataset` that the model knows."""
        return self._recommend(self._items, self._users, dataset, numUsers, exclude)

    def _recommend(
        self,
        source: _FactorTable,
        target: _FactorTable,
        subset: DataFrame | None,
        k: int,
        exclude: DataFrame | None,
    ) -> DataFrame:
        lists = ArrayType(StructType().add(target.column, IntegerType()).add("rating", FloatType()))
        queries = source
        if subset is not None:
            ids = subset.select(source.select_ids(subset, "the subset", "id"))
            queries = replace(source, factors=source.factors.join(ids, "id", "left_semi"))
            if not queries.row_count:  # An error elsewhere in Shortlist, but ALS returns no rows.
                return queries.factors.select(
                    F.col("id").alias(source.column), F.lit(None).cast(lists).alias("recommendations")
                )
        if exclude is not None:
            table = "the exclusions"
            exclude = exclude.select(
                source.select_ids(exclude, table, "user_id"), target.select_ids(exclude, table, "item_id")
            )
            if subset is not None:  # Checked against the whole model: the subset may have no exclusions.
                exclude = _drop_if_unused(exclude, queries.factors, source.factors)
        columns: dict[str, Any] = (
            {"exclude_user_column": "user_id", "exclude_item_column": "item_id"}
            if exclude is not None
            else {}
        )
        # Other options may name tables or paths that only Spark can resolve.
        is_plain = exclude is None and self._options.keys() == {"recall"}

        def read_queries() -> pa.Table | DataFrame:
            is_small = is_plain and queries.row_count * k <= _MAX_DRIVER_ENTRIES
            return queries.rows if is_small else queries.factors

        index, users = run_concurrently(lambda: target.index, read_queries)
        if isinstance(users, pa.Table) and (
            not isinstance(target.rows, pa.Table) or len(users) * target.row_count > _MAX_DRIVER_PAIRS
        ):
            users = queries.factors
        top = index.recommend(users, k=k, exclude=exclude, **(columns | self._options))
        if isinstance(top, pa.Table):
            top = create_dataframe(source.factors.sparkSession, top)
        return top.select(F.col("user_id").alias(source.column), F.col("recommendations").cast(lists))


def _drop_if_unused(
    exclude: DataFrame, subset_factors: DataFrame, model_factors: DataFrame
) -> DataFrame | None:
    """None if `exclude` has rows for ids of the model, but none for those of the subset."""

    def has_rows_for(factors: DataFrame) -> bool:
        return not exclude.join(
            factors.select(F.col("id").alias("user_id")), "user_id", "left_semi"
        ).isEmpty()

    return exclude if has_rows_for(subset_factors) or not has_rows_for(model_factors) else None


def _load_model(directory: str | PathLike[str]) -> ALSModel:
    saved = resolve_location(SparkSession.active(), str(directory))
    if not all((saved / part).exists() for part in ("metadata", "userFactors", "itemFactors")):
        raise InputError(
            f"{directory} is not a saved ALSModel: it lacks metadata, userFactors or itemFactors. Give the "
            "directory that ALSModel.save wrote; in a saved PipelineModel, it is under stages/."
        )
    return ALSModel.load(str(directory))
