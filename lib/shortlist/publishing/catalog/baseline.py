"""The summary of a catalog output's previous run, which must outlive the expiry of that run's commit.

The sources, in order: the commit's metadata; the counts in a table property; the rows themselves.
"""

import json
from contextlib import suppress
from datetime import date

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from shortlist.engines.spark.catalog_table import CatalogTable
from shortlist.engines.spark.frame import quote_column
from shortlist.results.summary import Summary

_COUNTS_PROPERTY = "shortlist.counts"
_USER_COUNT_KEYS = ("users", "cold_users", "short_lists", "empty_lists")
_COUNT_KEYS = (*_USER_COUNT_KEYS, "k", "items", "eligible_items", "zero_items", "recommendations")


def store_counts(table: CatalogTable, summary: Summary, run_date: date | None) -> None:
    """Copy the counts that the gate compares to a table property, which snapshot expiry retains."""
    counts = {key: summary[key] for key in _COUNT_KEYS} | {"run_date": run_date and str(run_date)}
    if pairs := summary["excluded_pairs"]:
        counts["excluded_pairs"] = {"matched": pairs["matched"]}
    with suppress(Exception):  # The rows are already published, and `load_summary` has a fallback.
        table.spark.sql(
            f"ALTER TABLE {table.name} SET TBLPROPERTIES ('{_COUNTS_PROPERTY}' = '{json.dumps(counts)}')"
        )


def load_summary(table: CatalogTable, format: str, run_date: date | None) -> tuple[Summary, bool] | None:
    """Return the summary of the latest run up to `run_date`, and whether it was derived from the rows.

    The summary's `run_date` is that run's date. Returns None if there is no such run.
    """
    commits = table.read_history(format).where(F.get_json_object("metadata", "$.command").isNotNull())
    rows = table.spark.table(table.name)
    previous_date = None
    if run_date:
        latest = rows.where(F.col("run_date") <= run_date).agg(F.max("run_date")).collect()[0][0]
        if latest is None:
            return None
        previous_date = str(latest)
        rows = rows.where(F.col("run_date") == latest)
        commits = commits.where(F.get_json_object("metadata", "$.run_date") == previous_date)
    if commit := commits.select("metadata").first():
        return json.loads(commit.metadata), False
    stored = json.loads(table.get_properties().get(_COUNTS_PROPERTY, "{}"))
    if rows.columns[1] in ("right_id", "cluster_id"):  # A similarity join's rows do not give its counts.
        return (stored, False) if stored and stored.get("run_date") == previous_date else None
    derived = _derive_counts(rows) | {"run_date": previous_date}
    # The property is set after the commit, so it may describe another run.
    if all(stored.get(key) == derived[key] for key in ("run_date", "recommendations")):
        return stored, False
    return (derived, True) if derived["recommendations"] else None


def _derive_counts(rows: DataFrame) -> Summary:
    """Count an output's lists. The number of listed items is a lower bound for the item counts."""
    is_cold = F.col("fallback") if ("fallback", "boolean") in rows.dtypes else F.lit(False)
    if "recommendations" in rows.columns:
        item = F.explode_outer("recommendations.item_id")
    else:
        item = quote_column(rows.columns[2])  # The long layout starts with the query id and the rank.
    entries = rows.select(
        quote_column(rows.columns[0]).alias("id"), item.alias("item"), is_cold.alias("cold")
    )
    lists = entries.groupBy("id").agg(F.count("item").alias("length"), F.max("cold").alias("cold"))
    histogram = lists.groupBy("length", "cold").agg(F.count("*").alias("users")).collect()
    k = max((row.length for row in histogram), default=0)
    item_count = entries.agg(F.count_distinct("item")).collect()[0][0]
    return {
        "k": k,
        "users": sum(row.users for row in histogram),
        "cold_users": sum(row.users for row in histogram if row.cold),
        "short_lists": sum(row.users for row in histogram if row.length < k),
        "empty_lists": sum(row.users for row in histogram if not row.length),
        "recommendations": sum(row.users * row.length for row in histogram),
        "items": item_count,
        "eligible_items": item_count,
        "zero_items": 0,
    }
