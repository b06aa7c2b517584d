"""Size limits that follow from the session's memory: of a broadcast index, a shard and a collected table."""

import math
import re

from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from shortlist.dataflow.engine import Resources
from shortlist.engines.spark.compat import get_setting, is_connect
from shortlist.engines.spark.internals import count_executors
from shortlist.limits import count_usable_cores, get_memory_budget

MB = 1 << 20
_MAX_DRIVER_THREADS = 8  # A cluster's driver often shares its machine.


def _get_size_setting(spark: SparkSession, key: str, default: str = "1g", default_unit: str = "m") -> int:
    """Return the setting `key` in bytes. `default_unit` applies to a number with no suffix."""
    number, unit = re.findall(r"(\d+)\s*([bkmgtp]?)", get_setting(spark, key, default).lower())[0]
    return int(number) << 10 * "bkmgtp".index(unit or default_unit)


def _get_cluster_manager(spark: SparkSession) -> str:
    return re.split(r"[\[:]", get_setting(spark, "spark.master"))[0]


def get_executor_heap_bytes(spark: SparkSession) -> int:
    is_local = _get_cluster_manager(spark) == "local"
    return _get_size_setting(spark, "spark.driver.memory" if is_local else "spark.executor.memory")


def compute_resources(spark: SparkSession) -> Resources:
    executor_bytes = get_executor_heap_bytes(spark)
    driver_bytes = _get_size_setting(spark, "spark.driver.memory")
    manager = _get_cluster_manager(spark)
    if is_connect(spark):
        partitions = spark.range(1 << 16).select(F.spark_partition_id().alias("index"))
        core_count = partitions.agg(F.max("index")).collect()[0][0] + 1
        executor_count = 1
    else:
        core_count = spark.sparkContext.defaultParallelism
        executor_count = max(count_executors(spark), 1)
    if manager == "local":
        executor_cores = core_count
    else:  # By default, an executor of a standalone cluster takes all of its worker's cores.
        default_cores = 1 if manager in ("yarn", "k8s") else math.ceil(core_count / executor_count)
        executor_cores = int(get_setting(spark, "spark.executor.cores", str(default_cores)))

    limits = {"half of the driver's or an executor's memory": min(executor_bytes, driver_bytes) / 2}
    if manager == "yarn":  # YARN sums the memory of processes, so it counts a shared index once per worker.
        default_overhead = f"{max(executor_bytes // 10 // MB, 384)}m"
        python_bytes = _get_size_setting(spark, "spark.executor.memoryOverhead", default_overhead)
        python_bytes += _get_size_setting(spark, "spark.executor.pyspark.memory", "0")
        limits["each core's share of spark.executor.memoryOverhead"] = python_bytes / executor_cores
    if is_connect(spark):
        limits["the client's memory budget"] = get_memory_budget().index_bytes
    index_limit = min(limits, key=limits.__getitem__)
    max_result_bytes = _get_size_setting(spark, "spark.driver.maxResultSize", default_unit="b")
    thread_count = min(count_usable_cores(), core_count if manager == "local" else _MAX_DRIVER_THREADS)
    collect_bytes = min(max_result_bytes or driver_bytes, driver_bytes) / 3  # Zero means unlimited.
    shard_bytes = min(executor_bytes / executor_cores / 4, 1024 * MB)
    return Resources(core_count, thread_count, limits[index_limit], index_limit, collect_bytes, shard_bytes)
