"""The types of Spark session that `pytest --spark TYPE` runs the behaviour suite on."""

import pickle
from contextlib import contextmanager
from unittest.mock import patch

from pyspark import cloudpickle
from pyspark.sql import SparkSession

from compat.servers import get_iceberg_settings, start_connect_server
from shortlist.engines.spark import compat
from shortlist.engines.spark.files.tasks import FileTask
from shortlist.engines.spark.launch.session import local_session

# Each is the opposite of its value in a direct run.
SWITCHED = {
    "spark.sql.ansi.enabled": str(compat.SERIES == "3.5").lower(),
    "spark.sql.artifact.isolation.enabled": "true",
    "spark.sql.execution.arrow.useLargeVarTypes": "true",
}


def execute_in_process(spark, prefix, operation):
    """Run a file operation's task without a Spark job. A command has over a hundred of them.

    The server shares this file system. In test_connect.py it does not, and the jobs are real.
    """
    task = pickle.loads(cloudpickle.dumps(FileTask(prefix, operation)))
    return FileTask.parse_result(next(task(iter([]))))


@contextmanager
def start_session(session_type, settings, directory):
    if session_type == "connect":
        with (
            start_connect_server(directory, settings) as url,
            SparkSession.builder.remote(url).getOrCreate() as spark,
            patch("shortlist.engines.spark.files.filesystems._execute_in_task", execute_in_process),
        ):
            yield spark
        return
    extra = (
        SWITCHED
        if session_type == "switched"
        else get_iceberg_settings(directory)
        if session_type == "iceberg"
        else {}
    )
    with local_session(settings | extra, delta=True, brief=True) as spark:
        yield spark
