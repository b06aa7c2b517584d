"""The spark-submit arguments of a direct run: Shortlist's defaults, overridden by the user's settings."""

import os
import re
import shlex
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path

from shortlist.engines.spark import compat
from shortlist.engines.spark.internals import get_jars_directory
from shortlist.limits import count_usable_cores

DELTA_SETTINGS = {
    "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
    "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
}
# Dependencies of Delta that Spark bundles. Excluding them saves most of the download.
_BUNDLED_PACKAGES = (
    "com.fasterxml.jackson.core:*",
    "org.apache.hadoop:hadoop-client-api",
    "org.apache.hadoop:hadoop-client-runtime",
    "org.apache.logging.log4j:*",
    "org.apache.parquet:*",
    "org.roaringbitmap:*",
    "org.slf4j:*",
)
_PACKAGES = "spark.jars.packages"
_EXCLUDES = "spark.jars.excludes"
_FLAGS = {_PACKAGES: "--packages", _EXCLUDES: "--exclude-packages"}
_LIST_KEYS = (*_FLAGS, "spark.sql.extensions")  # The user's values and Shortlist's are concatenated.


def build_launch_arguments(
    settings: Mapping[str, str], *, delta: bool = False, s3: bool = False, brief: bool = False
) -> list[str]:
    """Return the arguments for spark-submit, including the user's `PYSPARK_SUBMIT_ARGS`."""
    user_arguments = shlex.split(os.environ.get("PYSPARK_SUBMIT_ARGS", ""))
    user_arguments = [argument for argument in user_arguments if argument != "pyspark-shell"]
    user_settings = _read_user_settings(user_arguments)
    user_settings.pop("spark.master", None)  # Only `user_arguments`, which come later, override the master.
    layers = [_get_local_defaults(brief), settings]
    if delta:
        layers.append(_omit_provided_package(get_delta_settings(), "delta-spark", user_settings))
        if "unitycatalog" not in user_settings.get(_PACKAGES, ""):  # Delta needs it only for that catalog.
            layers.append({_EXCLUDES: "io.unitycatalog:*"})
    if s3:
        layers.append(_omit_provided_package(_get_s3_settings(), "hadoop-aws", user_settings))
    defaults = {key: value for layer in layers for key, value in layer.items()}
    arguments = []
    for key, value in defaults.items():
        if key not in user_settings and key not in _LIST_KEYS:
            arguments += ["--conf", f"{key}={value}"]
    arguments += user_arguments
    for key in _LIST_KEYS:
        values = (value for layer in [user_settings, *layers] for value in layer.get(key, "").split(","))
        if joined := ",".join(dict.fromkeys(filter(None, values))):
            arguments += [_FLAGS[key], joined] if key in _FLAGS else ["--conf", f"{key}={joined}"]
    return [*arguments, "pyspark-shell"]


def get_delta_settings() -> dict[str, str]:
    """Return the settings that enable Delta, with the jar for the installed pyspark and delta-spark."""
    return {_PACKAGES: compat.get_delta_package(), _EXCLUDES: ",".join(_BUNDLED_PACKAGES)} | DELTA_SETTINGS


def _get_s3_settings() -> dict[str, str]:
    """Configure Hadoop's S3 connector from the `AWS_` variables that the local engine reads."""
    settings = {"s3.impl": "org.apache.hadoop.fs.s3a.S3AFileSystem"}
    if endpoint := os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"):
        settings |= {"s3a.endpoint": endpoint, "s3a.path.style.access": "true"}
    if region := os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION"):
        settings["s3a.endpoint.region"] = region
    hadoop_settings = {f"spark.hadoop.fs.{key}": value for key, value in settings.items()}
    return hadoop_settings | {_PACKAGES: compat.get_hadoop_package("hadoop-aws")}


def _omit_provided_package(
    settings: dict[str, str], jar_name: str, user_settings: Mapping[str, str]
) -> dict[str, str]:
    """Return `settings` without its package if the user's Spark has any version of `jar_name`."""
    is_configured = any(jar_name in user_settings.get(key, "") for key in (_PACKAGES, "spark.jars"))
    is_installed = any(get_jars_directory().glob(f"{jar_name}*"))
    return settings | {_PACKAGES: ""} if is_configured or is_installed else settings


def _get_local_defaults(brief: bool) -> dict[str, str]:
    core_count = count_usable_cores()
    jit_options = "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=240m" if brief else ""
    return {
        "spark.master": f"local[{core_count},3]",  # Three attempts per task, to survive a killed worker.
        "spark.driver.memory": os.environ.get("SPARK_DRIVER_MEMORY", f"{1024 + 512 * core_count}m"),
        "spark.driver.extraJavaOptions": f"-XX:+UseParallelGC {jit_options}",
        "spark.python.daemon.module": "shortlist.engines.spark.launch.daemon",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.shuffle.partitions": str(2 * core_count),
        "spark.databricks.delta.snapshotPartitions": str(core_count),
        # Otherwise each generated class is compiled through a class loader that makes RPCs to the driver.
        "spark.sql.artifact.isolation.enabled": "false",
        "spark.python.sql.dataFrameDebugging.enabled": "false",
    }


def parse_properties(text: str) -> dict[str, str]:
    """Return the `spark.` settings in the text of a properties file."""
    text = re.sub(r"\\\n\s*", "", text)
    return dict(re.findall(r"^[ \t]*(spark\.[^\s=:]+)[ \t]*[=:]?[ \t]*(.*?)\s*$", text, re.MULTILINE))


def _read_user_settings(arguments: list[str]) -> dict[str, str]:
    """Return the settings in spark-defaults.conf, overridden by those in spark-submit's `arguments`."""
    tokens = [token for text in arguments for token in (text.split("=", 1) if text[:2] == "--" else [text])]
    flags = dict(pairwise(tokens))
    directory = Path(os.environ.get("SPARK_CONF_DIR") or get_jars_directory().with_name("conf"))
    path = Path(flags.get("--properties-file") or directory / "spark-defaults.conf")
    settings = parse_properties(path.read_text(errors="replace")) if path.is_file() else {}
    settings |= (value.partition("=")[::2] for flag, value in pairwise(tokens) if flag in ("--conf", "-c"))
    return settings | {
        key: flags[flag] for key, flag in (_FLAGS | {"spark.jars": "--jars"}).items() if flag in flags
    }
