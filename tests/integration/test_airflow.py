"""The DAG under real Airflow, in an environment of its own that is built once and kept in `build/`."""

import json
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from integration.cluster import JOBS, spark_environment, submit_settings
from integration.nightly import K, Tables

pytestmark = pytest.mark.integration
ROOT = Path(__file__).parents[2]
REQUIREMENTS = Path(__file__).with_name("airflow-requirements.txt")

DESCRIBE = """
import json
from shortlist_nightly import dag
tasks = {task.task_id: [sorted(task.upstream_task_ids), task.retries, [each.name for each in task.outlets]]
         for task in dag.tasks}
print(json.dumps([type(dag.timetable).__name__, tasks]))
"""
ARGUMENTS = """
import json
from shortlist_nightly import dag
print(json.dumps({task.task_id: task.application_args[2:] for task in dag.tasks}))
"""
RUN = """
import sys, pendulum
from shortlist_nightly import dag
run = dag.test(logical_date=pendulum.parse(sys.argv[1]) if sys.argv[1:] else None)
sys.exit(run.state != "success")
"""


@pytest.fixture(scope="module")
def airflow(tmp_path_factory):
    """Runs Airflow's Python, with a fresh database, and returns what it printed."""
    directory = ROOT / "build/airflow"
    installed = directory / REQUIREMENTS.name
    if not installed.exists() or installed.read_text() != REQUIREMENTS.read_text():
        uv = [sys.executable, "-m", "uv", "--quiet"]
        subprocess.run([*uv, "venv", "--clear", "--python", sys.executable, directory], check=True)
        subprocess.run(
            [*uv, "pip", "install", "--python", directory, "--no-deps", "-r", REQUIREMENTS], check=True
        )
        shutil.copy(REQUIREMENTS, installed)
    home, dags = tmp_path_factory.mktemp("airflow"), ROOT / "airflow_dags"
    environment = spark_environment(
        AIRFLOW_HOME=str(home), AIRFLOW__CORE__DAGS_FOLDER=str(dags), AIRFLOW__CORE__LOAD_EXAMPLES="false"
    )

    def python(*arguments, **extra):
        command = [directory / "bin/python", *arguments]
        done = subprocess.run(command, env=environment | extra, cwd=dags, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-5000:]
        return done.stdout

    python("-m", "airflow", "db", "migrate")
    return python


def configure(tables, master, commands, archive=None, options=""):
    """Write the DAG's three settings files, and return the environment that points at them."""
    directory = tables.directory
    paths = "".join(f'{role} = "{directory / role}"\n' for role in ("items", "users", "index", "output"))
    similar = f'[similar-items]\noutput = "{directory / "similar"}"\n'
    (directory / "shortlist.toml").write_text(f"{paths}k = {K}\nrecall = 1\n{options}\n{similar}")
    spark = submit_settings() | ({} if archive else {"spark.pyspark.python": sys.executable})
    (directory / "spark.properties").write_text("".join(f"{key} {value}\n" for key, value in spark.items()))
    (directory / "airflow.toml").write_text(f"""
        config = "shortlist.toml"
        properties = "spark.properties"
        jobs = "{JOBS}"
        {f'archive = "{archive}"' if archive else ""}
        connection = "spark_default"
        start-date = 2020-01-01
        cron = "0 3 * * *"
        on-refresh = true
        retries = 0
        [commands]
        {commands}
    """)
    return {
        "SHORTLIST_AIRFLOW_CONFIG": str(directory / "airflow.toml"),
        "AIRFLOW_CONN_SPARK_DEFAULT": json.dumps({"conn_type": "spark", "host": master}),
    }


def test_the_shipped_settings_make_a_nightly_dag(airflow):
    timetable, tasks = json.loads(airflow("-c", DESCRIBE).splitlines()[-1])
    assert timetable == "CronTriggerTimetable"
    assert tasks == {
        "build-index": [[], 2, ["hdfs:///recommender/index"]],
        "recommend": [["build-index"], 2, ["hdfs:///recommender/recommendations"]],
        "similar-items": [["build-index"], 2, ["hdfs:///recommender/similar_items"]],
    }


def test_each_option_goes_to_the_commands_that_read_its_table(airflow, tmp_path):
    commands = """build-index = []
        recommend = ["--users-where", "active"]
        similar-items = ["--index-version=1"]
        [rows]
        users-where = "u"
        exclude-where = "e"
    """
    settings = configure(Tables.generate(tmp_path), "local", commands, options='exclude = ["a", "b"]')
    arguments = json.loads(airflow("-c", ARGUMENTS, **settings).splitlines()[-1])
    tag = "--index-tag={{ run_id }}"
    assert arguments["build-index"] == [tag, "--hold-for=recommend", "--users-where=u"]
    assert arguments["recommend"][1:] == [tag, "--exclude-where=e", "--users-where", "active"]
    assert arguments["similar-items"][1:] == ["--index-version=1"]
    tasks = json.loads(airflow("-c", DESCRIBE, **settings).splitlines()[-1])[1]
    assert tasks.keys() == arguments.keys()


def test_incremental_tasks_publish_their_changes_as_assets(airflow, command, tmp_path):
    changes = {name: str(tmp_path / f"{name}-changes") for name in ("recommend", "similar-items")}
    commands = f"""build-index = []
        recommend = []
        similar-items = ["--incremental", "--changes-output={changes["similar-items"]}"]
    """
    options = f'[recommend]\nincremental = true\nchanges_output = "{changes["recommend"]}"'
    settings = configure(Tables.generate(tmp_path), "local", commands, options=options)
    *_, description, arguments = airflow("-c", DESCRIBE + ARGUMENTS, **settings).splitlines()
    tasks = json.loads(description)[1]
    assert tasks["recommend"][2] == [str(tmp_path / "output"), changes["recommend"]]
    assert tasks["similar-items"][2] == [str(tmp_path / "similar"), changes["similar-items"]]

    for run_date in ("2031-05-04", "2031-05-05"):  # The tasks' command lines, on the local engine.
        for name, templates in json.loads(arguments).items():
            rendered = [re.sub(r"\{\{.*\}\}", run_date, template) for template in templates]
            assert command(name, "--config", tmp_path / "shortlist.toml", *rendered).status == 0
    for path in changes.values():
        summary = json.loads(Path(path, "run_date=2031-05-05/_shortlist/summary.json").read_text())
        assert summary["incremental"]["reused"] == summary["users"]
        assert set(pq.read_table(path)["run_date"].to_pylist()) == {"2031-05-04"}


def test_backfill_without_dated_inputs_fails_before_submitting(airflow, tmp_path):
    settings = configure(Tables.generate(tmp_path), "local", "build-index = []\nrecommend = []")
    output = airflow("-c", RUN.replace('!= "success"', '!= "failed"'), "2021-02-03", **settings)
    assert "would read the current inputs" in output
    assert not (tmp_path / "index").exists()


def test_a_run_with_no_logical_date_and_then_a_backfill(airflow, cluster, command, tmp_path):
    started = datetime.now(UTC).date()
    tonight = Tables.generate(tmp_path)
    commands = 'build-index = []\nrecommend = []\nsimilar-items = ["--k", "{{ 1 + 1 }}"]'
    settings = configure(tonight, cluster.url, commands, cluster.archive)
    (events := tmp_path / "events").mkdir()
    (tmp_path / "spark-defaults.conf").write_text(f"spark.eventLog.enabled true\nspark.eventLog.dir {events}")
    airflow("-c", RUN, **settings, SPARK_CONF_DIR=str(tmp_path))
    assert len(list(events.glob("*app-*"))) == 3  # The cluster's own settings were kept.
    (today,) = (path.name.removeprefix("run_date=") for path in (tmp_path / "output").iterdir())
    assert str(started) <= today <= str(datetime.now(UTC).date())

    # The tables now hold two days, and another run builds an index between this one's two tasks.
    backfill = Tables.generate(tmp_path / "then", seed=1)
    for role in ("items", "users"):
        days = {today: pq.read_table(tmp_path / role), "2021-02-03": pq.read_table(backfill.directory / role)}
        shutil.rmtree(tmp_path / role)
        for day, rows in days.items():
            pq.write_to_dataset(rows.append_column("dt", pa.repeat(day, len(rows))), tmp_path / role, ["dt"])
    rows = "".join(f"{role}-where = \"dt = '{{date}}'\"\n" for role in ("items", "users"))
    settings = configure(tonight, "local[1]", f"update-index = []\nrecommend = []\n[rows]\n{rows}")
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(airflow, "-c", RUN, "2021-02-03", **settings)
        while not (tmp_path / "index/v2/manifest.json").exists() and not run.done():
            time.sleep(0.05)
        other = ("--items", tmp_path / "items" / f"dt={today}", "--index", tmp_path / "index")
        assert command("build-index", *other, "--keep-versions", 1).status == 0
        assert not (tmp_path / "output/run_date=2021-02-03").exists()
        run.result()
    np.testing.assert_array_equal(tonight.read_published_ids(today), tonight.compute_expected_ids())
    np.testing.assert_array_equal(
        backfill.read_published_ids("2021-02-03", tmp_path / "output"), backfill.compute_expected_ids()
    )
    assert not list(tmp_path.glob("index/v*/_holds/*"))
    similar = pq.read_table(tmp_path / "similar")
    assert similar.num_rows == len(tonight.items)
    assert {len(row) for row in similar["recommendations"].to_pylist()} == {2}
