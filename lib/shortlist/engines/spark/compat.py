"""Differences between Spark versions, and between classic sessions and Spark Connect."""

import logging
from importlib import metadata
from typing import Any

import pyspark
from pyspark import StorageLevel
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession

from shortlist.engines.spark.internals import get_jars_directory

SERIES = ".".join(pyspark.__version__.split(".")[:2])
SUPPORTS_JAVA_25 = SERIES not in ("3.5", "4.0", "4.1")
JAVA_VERSIONS = "17, 21 or 25" if SUPPORTS_JAVA_25 else "17 or 21"


def is_connect(spark: SparkSession) -> bool:
    return ".connect." in type(spark).__module__


def get_setting(spark: SparkSession, key: str, default: str = "") -> str:
    """Return the session's value for `key`, or `default` if it is unset or the server denies access."""
    try:
        return spark.conf.get(key, None) or default
    except PySparkException:
        return default


def get_pyspark_logger(name: str) -> logging.Logger:
    """Return one of PySpark's loggers. From Spark 4.0, it must be created as a `PySparkLogger`."""
    if SERIES == "3.5":
        return logging.getLogger(name)
    from pyspark.logger import PySparkLogger

    return PySparkLogger.getLogger(name)


def get_scala_version(series: str = SERIES) -> str:
    return "2.12" if series.startswith("3.") else "2.13"


def get_delta_package(series: str = SERIES, delta_version: str | None = None) -> str:
    """Return the Maven coordinates of Delta's jar, by default for the installed pyspark and delta-spark."""
    version = delta_version or metadata.version("delta-spark")
    release = tuple(map(int, version.split(".")[:2]))
    if series in ("4.1", "4.2") and release >= (4, 5):  # pip allows this pair, but no such jar exists.
        version = "4.4.1"
    series_prefix = f"{series}_" if release >= (4, 1) else ""
    return f"io.delta:delta-spark_{series_prefix}{get_scala_version(series)}:{version}"


def get_hadoop_package(name: str) -> str:
    """Return the Maven coordinates of the Hadoop module `name`, in the version that Spark bundles."""
    jar = next(get_jars_directory().glob("hadoop-client-api-*.jar"))
    return f"org.apache.hadoop:{name}:{jar.stem.removeprefix('hadoop-client-api-')}"


def supports_parquet_footer(footer: Any) -> bool:
    """Spark 3.5 fails on a Parquet file with float16 in any column, even one that it does not read."""
    return SERIES != "3.5" or all(str(column.logical_type) != "Float16" for column in footer.schema)


def create_checkpoint(dataframe: DataFrame) -> DataFrame | None:
    """Materialize `dataframe` on disk. Return None if the server does not support checkpoints."""
    spark = dataframe.sparkSession
    if not is_connect(spark) and spark.sparkContext.getCheckpointDir():
        return dataframe.checkpoint()
    if SERIES == "3.5":
        return dataframe.localCheckpoint()
    if is_connect(spark):
        try:
            spark.range(1).localCheckpoint()
        except PySparkException:
            return None
    return dataframe.localCheckpoint(storageLevel=StorageLevel.DISK_ONLY)
