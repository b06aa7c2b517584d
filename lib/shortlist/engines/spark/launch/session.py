"""A command's Spark session: tuned for one machine when run directly, and otherwise the cluster's."""

import logging
import os
import re
import shlex
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

from pyspark.errors import ParseException, PySparkException, PySparkRuntimeError
from pyspark.sql import SparkSession

from shortlist.engines.spark import compat, internals
from shortlist.engines.spark.conditions import TIME_ZONE_KEY
from shortlist.engines.spark.errors import get_first_line
from shortlist.engines.spark.launch.settings import DELTA_SETTINGS, build_launch_arguments
from shortlist.errors import InputError

_INSTALL_JAVA = f"Spark {compat.SERIES} needs Java {compat.JAVA_VERSIONS}: install it, and set JAVA_HOME."


def require_delta(spark: SparkSession, label: str) -> None:
    """Raise unless the session has Delta. Some platforms have it with no extension, so probe the parser."""
    if "delta" in compat.get_setting(spark, "spark.sql.extensions").lower():
        return
    try:
        spark.sql("EXPLAIN DESCRIBE DETAIL shortlist_probe")
        spark.sql("EXPLAIN VACUUM shortlist_probe DRY RUN")
    except ParseException:
        flags = " ".join(f"--conf {key}={value}" for key, value in DELTA_SETTINGS.items())
        raise InputError(
            f"Delta is needed for {label}, but this Spark session was started without it. Install "
            f"delta-spark, and start Spark with its jar and: {flags}"
        ) from None
    except PySparkException:  # The statements were parsed, and only the table is missing.
        return


@contextmanager
def open_session(
    name: str, remote: str | None, *, delta: bool, s3: bool, catalog: bool, brief: bool
) -> Iterator[SparkSession]:
    """Start Spark, or connect to it, and stop afterwards. A running session is used as it is."""
    # PySpark logs a Java stack trace for some errors that commands report themselves.
    for logger_name in ("DataFrameQueryContextLogger", "SQLQueryContextLogger"):
        compat.get_pyspark_logger(logger_name).setLevel(logging.CRITICAL)
    if not remote and (active_session := SparkSession.getActiveSession()):
        yield active_session
        return
    settings = {"spark.app.name": name}
    if catalog:
        settings["spark.sql.catalogImplementation"] = "hive"
    if remote:
        context: Any = _connect_to_server(remote)
    elif "PYSPARK_GATEWAY_PORT" in os.environ:
        context = _get_submitted_session(settings)
    else:
        context = local_session(settings, delta=delta and _has_delta(), s3=s3, brief=brief)
    with context as spark:
        yield spark


def _has_delta() -> bool:
    return any(metadata.distributions(name="delta-spark"))


@contextmanager
def _connect_to_server(remote: str) -> Iterator[SparkSession]:
    server = remote.partition(";")[0]  # The parameters may include an access token.
    with _set_environment_variable("SPARK_CONNECT_MODE_ENABLED", "1"):
        try:
            spark: Any = SparkSession.builder.remote(remote).create()
        except (ImportError, PySparkException) as error:
            raise InputError(f"Cannot use Spark Connect: {get_first_line(error)}") from None
        try:
            with internals.limit_connect_retries(spark, 4), warnings.catch_warnings(action="ignore"):
                _ = spark.version
        except PySparkException as error:
            internals.close_connect_client(spark)
            internals.disable_connect_finalizer(spark)
            cause = (
                match[1] if (match := re.search(r'details = "(.*)"', str(error))) else get_first_line(error)
            )
            raise InputError(f"Cannot use the Spark Connect server {server}: {cause}") from None
        try:  # In Spark 4.0, a Connect session is not a context manager.
            spark.conf.set(TIME_ZONE_KEY, "UTC")  # See `conditions.filter_in_utc`.
            yield spark
        finally:
            spark.stop()
            internals.disable_connect_finalizer(spark)


def _get_submitted_session(defaults: Mapping[str, str]) -> SparkSession:
    """Return the session of spark-submit, whose settings override `defaults`."""
    from pyspark import SparkConf  # Absent from a Spark Connect client.

    internals.attach_to_submitted_jvm()
    conf = SparkConf()
    for key, value in defaults.items():
        conf.setIfMissing(key, value)
    return SparkSession.builder.config(conf=conf).getOrCreate()


@contextmanager
def local_session(
    settings: Mapping[str, str], *, delta: bool = False, s3: bool = False, brief: bool = False
) -> Iterator[SparkSession]:
    """Start Spark in local mode. It logs to a file, which is kept only after an unexpected error.

    `brief` disables the JVM's optimising compiler, whose cost a short session does not amortize.
    """
    from pyspark import SparkContext

    _require_java()
    os.environ["PYSPARK_PYTHON"] = sys.executable
    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    arguments = build_launch_arguments(settings, delta=delta, s3=s3, brief=brief)
    with (
        tempfile.NamedTemporaryFile("a", prefix="shortlist-spark-", suffix=".log", delete=False) as log,
        _set_environment_variable("PYSPARK_SUBMIT_ARGS", shlex.join(arguments)),
    ):
        try:
            gateway = internals.launch_jvm(log)
        except PySparkRuntimeError:
            raise InputError(_describe_launch_failure(Path(log.name))) from None
    try:
        # Java 24 removed an API that Hadoop calls in Spark before 4.2.
        java_version = gateway.jvm.java.lang.System.getProperty("java.specification.version")
        if float(java_version) >= 24 and not compat.SUPPORTS_JAVA_25:
            raise InputError(f"Java {java_version} is too new. {_INSTALL_JAVA}")
        SparkContext(gateway=gateway)
        with SparkSession.builder.getOrCreate() as spark:
            yield spark
    except (InputError, KeyboardInterrupt, OSError):
        os.unlink(log.name)
        raise
    except Exception as error:
        error.add_note(f"Spark's log is in {log.name}")
        raise
    os.unlink(log.name)


@contextmanager
def _set_environment_variable(name: str, value: str) -> Iterator[None]:
    """Set an environment variable, and restore it on exit."""
    previous_value = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if previous_value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = previous_value


def _require_java() -> None:
    java_home = os.environ.get("JAVA_HOME")
    if not shutil.which(os.path.join(java_home, "bin", "java") if java_home else "java"):
        cause = (
            f"JAVA_HOME is {java_home}, which has no bin/java"
            if java_home
            else "there is no java on the PATH"
        )
        raise InputError(f"Java is missing: {cause}. {_INSTALL_JAVA}")


def _describe_launch_failure(log_path: Path) -> str:
    text = log_path.read_text(errors="replace")
    if "UnsupportedClassVersionError" in text:
        cause = f"This Java is too old. {_INSTALL_JAVA}"
    elif "unresolved dependency" in text or "download failed" in text:
        cause = (
            "The jars for Delta or S3 could not be fetched. "
            "Set DEFAULT_ARTIFACT_REPOSITORY to a Maven repository that this machine can reach."
        )
    else:
        cause = "Check JAVA_HOME, SPARK_HOME and PYSPARK_SUBMIT_ARGS."
    return f"Spark did not start. {cause} Its log is in {log_path}"
