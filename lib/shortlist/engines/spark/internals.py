"""Every call to a private or undocumented PySpark API, each with the reason that no public one will do.

Check this module first when a Spark release breaks the engine. PySpark is imported inside the functions:
a Spark Connect client lacks the classic modules, and `run_python_daemon` must edit `sys.path` first.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import pyarrow as pa


def get_jars_directory() -> Path:
    """Return the directory of Spark's jars. `SPARK_HOME` is unset for a pip installation."""
    from pyspark.find_spark_home import _find_spark_home

    return Path(_find_spark_home(), "jars")


def launch_jvm(log_file: IO[str]) -> Any:
    """Start the driver's JVM and return its Py4J gateway. The session builder cannot redirect its output."""
    from pyspark.java_gateway import launch_gateway

    return launch_gateway(None, {"stdout": log_file, "stderr": log_file})


def attach_to_submitted_jvm() -> None:
    """Connect to the JVM of spark-submit. Until then, `SparkConf()` lacks the submitted settings."""
    from pyspark import SparkContext

    SparkContext._ensure_initialized()


def count_executors(spark: Any) -> int:
    """Return the number of executors, without the driver. Python's `StatusTracker` does not list them."""
    return len(spark.sparkContext._jsc.sc().statusTracker().getExecutorInfos()) - 1


def get_hadoop_path_class(spark: Any) -> Any:
    """Return Hadoop's `Path` class. PySpark has no file system API."""
    return getattr(spark._jvm, "org.apache.hadoop.fs.Path")


def create_hadoop_configuration(spark: Any) -> Any:
    """Return the Hadoop configuration of Spark's own readers, which includes the session's credentials."""
    return spark._jsparkSession.sessionState().newHadoopConf()


def collect_arrow_batches(dataframe: Any) -> list[pa.RecordBatch]:
    """Collect a DataFrame. Spark 3.5 has no `toArrow`, and `toPandas` turns nullable integers into floats."""
    if hasattr(type(dataframe), "toArrow"):
        return list(dataframe.toArrow().to_batches())
    return list(dataframe._collect_as_arrow())


def create_dataframe(spark: Any, table: pa.Table) -> Any:
    """Load `table` without a Python worker. Before Spark 4.0, `createDataFrame` rejects an Arrow table."""
    from pyspark.sql import DataFrame
    from pyspark.sql.pandas.serializers import ArrowStreamSerializer
    from pyspark.sql.pandas.types import from_arrow_schema

    if hasattr(DataFrame, "toArrow"):
        return spark.createDataFrame(table)
    utilities = spark._jvm.PythonSQLUtils
    batches = spark._sc._serialize_to_jvm(
        table.to_batches(),
        ArrowStreamSerializer(),
        utilities.readArrowStreamFromFile,
        spark._jvm.ArrowIteratorServer,
    )
    schema_json = from_arrow_schema(table.schema).json()
    return DataFrame(utilities.toDataFrame(batches, schema_json, spark._jsparkSession), spark)


def list_scanned_files(dataframe: Any) -> list[str] | None:
    """Return the URIs of a classic DataFrame that only selects columns of unpartitioned Parquet files.

    Return None for any other plan. `inputFiles` does not tell whether the rows are transformed.
    """
    from py4j.protocol import Py4JError

    def get_class_name(value: Any) -> str:
        return str(value.getClass().getSimpleName())

    try:
        plan = node = dataframe._jdf.queryExecution().withCachedData()
        while node.nodeName() in ("Project", "SubqueryAlias", "View"):
            node = node.child()
        if node.nodeName() != "LogicalRelation" or not plan.outputSet().subsetOf(node.outputSet()):
            return None
        relation = node.relation()
        is_plain_scan = (
            get_class_name(relation) == "HadoopFsRelation"
            and get_class_name(relation.fileFormat()) == "ParquetFileFormat"
            and get_class_name(relation.location()) == "InMemoryFileIndex"  # Lists the files only once.
            and relation.partitionSchema().isEmpty()
            and relation.options().keys().mkString().lower() in ("", "path", "paths")
        )
        return list(relation.inputFiles()) if is_plain_scan else None
    except Py4JError:  # A platform may deny access to these classes.
        return None


def to_spark_type(data_type: pa.DataType) -> Any:
    """Return the Spark type of a portable Arrow type. The public conversion needs data and a session."""
    from pyspark.sql.pandas.types import from_arrow_type

    return from_arrow_type(data_type, prefer_timestamp_ntz=True)


@contextmanager
def limit_connect_retries(spark: Any, max_retries: int) -> Iterator[None]:
    """Limit a Spark Connect client's retries. No setting does, and by default they last ten minutes."""
    from pyspark.sql.connect.client.retries import DefaultPolicy

    original_policies = spark.client.get_retry_policies()
    spark.client.set_retry_policies([DefaultPolicy(max_retries=max_retries)])
    try:
        yield
    finally:
        spark.client.set_retry_policies(original_policies)


def close_connect_client(spark: Any) -> None:
    """Close the channel to an unreachable server. `SparkSession.stop` would send it a request."""
    spark.client.close()


def run_python_daemon() -> None:
    """Run PySpark's worker daemon from the installed package.

    Spark puts a zipped copy of pyspark first on the workers' `sys.path`, and no setting removes it. Bytecode
    is not cached for a zip file, so every worker would compile it again.
    """
    sys.path[:] = [entry for entry in sys.path if not entry.endswith((".zip", ".jar"))]
    from pyspark.daemon import manager

    manager()


def disable_connect_finalizer(spark: Any) -> None:
    """Keep a closed session from closing its client again when it is garbage collected.

    In Spark 4.0, that shuts down a thread pool that all sessions share, at any allocation. A concurrent
    request of a later session then fails or deadlocks.
    """
    spark.client.close = lambda: None
