"""Evaluation of SQL conditions in UTC, as on the local engine, whatever the session's time zone."""

import re
import threading

from pyspark.sql import DataFrame

from shortlist.engines.spark.compat import is_connect
from shortlist.errors import InputError

TIME_ZONE_KEY = "spark.sql.session.timeZone"
_UTC_ZONE_IDS = ("UTC", "Etc/UTC", "GMT", "Etc/GMT", "Z", "+00:00")
_CLOCK_OR_EPOCH_FUNCTION = r"(?i)\b(current_date|curdate|now|\w*timestamp\w*\s*\(|from_unixtime)"
_TIME_ZONE_LOCK = threading.Lock()


def filter_in_utc(dataframe: DataFrame, condition: str) -> DataFrame:
    """Return the rows that satisfy `condition`. Raise `PySparkException` now if it is invalid.

    A classic session binds each expression to the session's time zone during analysis, so UTC is set only
    for that long. Spark Connect analyzes the plan again for each action, so its session must be in UTC.
    """
    spark = dataframe.sparkSession
    with _TIME_ZONE_LOCK:
        time_zone = spark.conf.get(TIME_ZONE_KEY) or "UTC"
        if time_zone in _UTC_ZONE_IDS:
            return _analyze_filter(dataframe, condition)
        if is_connect(spark):
            if _depends_on_time_zone(dataframe, condition):
                raise InputError(
                    f"The condition {condition!r} must be evaluated in UTC, but the time zone of this Spark "
                    f"Connect session is {time_zone}. Set {TIME_ZONE_KEY} to UTC, or filter the DataFrame "
                    "before passing it."
                )
            return _analyze_filter(dataframe, condition)
        spark.conf.set(TIME_ZONE_KEY, "UTC")
        try:
            return _analyze_filter(dataframe, condition)
        finally:
            spark.conf.set(TIME_ZONE_KEY, time_zone)


def _analyze_filter(dataframe: DataFrame, condition: str) -> DataFrame:
    filtered = dataframe.where(condition)
    _ = filtered.schema  # Forces analysis, which Spark Connect defers.
    return filtered


def _depends_on_time_zone(dataframe: DataFrame, condition: str) -> bool:
    """Whether `condition` names a column with zoned timestamps, or a function of the clock or the epoch."""
    zoned_columns = (field.name for field in dataframe.schema if '"timestamp"' in field.dataType.json())
    return bool(re.search(_CLOCK_OR_EPOCH_FUNCTION, condition)) or any(
        re.search(rf"(?i)(?<!\w){re.escape(name)}(?!\w)", condition) for name in zoned_columns
    )
