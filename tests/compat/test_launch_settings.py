"""The Spark settings of a direct run, and those in the shipped files."""

import re
from itertools import pairwise
from pathlib import Path

from shortlist.engines.spark import compat
from shortlist.engines.spark.launch.settings import DELTA_SETTINGS, build_launch_arguments, parse_properties

ROOT = Path(__file__).parents[2]


def test_user_settings_override_defaults_and_lists_are_concatenated(tmp_path, monkeypatch):
    user_defaults = """# Comment
        spark.driver.memory = 9g
        spark.sql.extensions com.shop.Rules
        spark.jars.packages a:b:1
    """
    (tmp_path / "spark-defaults.conf").write_text(user_defaults)
    monkeypatch.setenv("SPARK_CONF_DIR", str(tmp_path))
    monkeypatch.setenv("PYSPARK_SUBMIT_ARGS", "--conf spark.ui.enabled=true pyspark-shell")
    arguments = build_launch_arguments({}, delta=True, s3=True)
    settings = dict(value.split("=", 1) for flag, value in pairwise(arguments) if flag == "--conf")
    assert "spark.driver.memory" not in settings
    assert settings["spark.ui.enabled"] == "true"
    assert settings["spark.sql.extensions"] == f"com.shop.Rules,{DELTA_SETTINGS['spark.sql.extensions']}"
    packages = dict(pairwise(arguments))["--packages"]
    assert packages.split(",") == [
        "a:b:1",
        compat.get_delta_package(),
        compat.get_hadoop_package("hadoop-aws"),
    ]


def test_a_jar_that_the_user_names_is_not_fetched_again(monkeypatch):
    monkeypatch.setenv("PYSPARK_SUBMIT_ARGS", "--packages=org.apache.hadoop:hadoop-aws:3.3.6 pyspark-shell")
    assert (
        dict(pairwise(build_launch_arguments({}, s3=True)))["--packages"]
        == "org.apache.hadoop:hadoop-aws:3.3.6"
    )


def test_the_shipped_properties_name_the_jar_for_the_pinned_versions():
    pins = dict(re.findall(r"^([\w-]+)==(\S+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE))
    expected = compat.get_delta_package(pins["pyspark"].rpartition(".")[0], pins["delta-spark"])
    assert parse_properties((ROOT / "conf/spark.properties").read_text())["spark.jars.packages"] == expected


def test_the_documented_jars_are_those_that_the_makefile_tests():
    versions = re.findall(r"SPARK_(\S+) :=.* delta-spark==(\S+)", (ROOT / "Makefile").read_text())
    documented = re.findall(r"\| (\S+) \| `(io\.delta:\S+)`", (ROOT / "docs/stores.md").read_text())
    assert documented
    assert documented == [(series, compat.get_delta_package(series, version)) for series, version in versions]
