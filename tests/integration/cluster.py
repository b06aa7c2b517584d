"""A real standalone Spark cluster on loopback, for tests and benchmarks."""

import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pyspark

from shortlist.engines.spark.launch.settings import DELTA_SETTINGS, parse_properties

SPARK_HOME = Path(pyspark.__file__).parent
JOBS = Path(__file__).parents[2] / "jobs"
SHIPPED_PROPERTIES = JOBS.with_name("conf") / "spark.properties"
FAST_START_JVM_OPTIONS = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"


@dataclass(frozen=True)
class Cluster:
    url: str
    workers: list[psutil.Process]
    archive: Path

    def executors(self):
        """Return the executors' JVM processes.

        A worker can have another child: the subshell that `spark-class` left unreaped when it executed Java.
        """
        return [child for worker in self.workers for child in worker.children() if child.name() == "java"]

    def submit_command(self, command, *arguments, settings=None, delta=False):
        """Return the spark-submit command for a job. Run it in `spark_environment()`."""
        settings = submit_settings(delta) | (settings or {})
        return [
            str(SPARK_HOME / "bin/spark-submit"),
            *("--master", self.url, "--archives", f"{self.archive}#environment"),
            *(f"--conf={key}={value}" for key, value in settings.items()),
            str(JOBS / f"{command.replace('-', '_')}.py"),
            *map(str, arguments),
        ]


def submit_settings(delta=False):
    """Return conf/spark.properties without its executor sizes, with this machine's Python for the driver."""
    settings = parse_properties(SHIPPED_PROPERTIES.read_text())
    omitted = ["spark.driver.memory", "spark.executor.memory", "spark.executor.cores"]
    omitted += [] if delta else ["spark.jars.packages", *DELTA_SETTINGS]
    return {key: value for key, value in settings.items() if key not in omitted} | {
        "spark.pyspark.driver.python": sys.executable,
        "spark.ui.enabled": "false",
        "spark.sql.shuffle.partitions": "4",
        "spark.driver.extraJavaOptions": FAST_START_JVM_OPTIONS,
        "spark.executor.extraJavaOptions": FAST_START_JVM_OPTIONS,
    }


def spark_environment(**extra):
    """Return `os.environ` with Spark on the PATH, and without the variables that select a Python."""
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(("PYSPARK", "PYTHON"))}
    path = f"{SPARK_HOME / 'bin'}{os.pathsep}{os.environ['PATH']}"
    return inherited | {"SPARK_HOME": str(SPARK_HOME), "SPARK_LOCAL_IP": "127.0.0.1", "PATH": path} | extra


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def standalone_cluster(directory, archive, *, workers=2, memory="2g"):
    """Start a master and one-core workers in `directory`. `archive` is from `pack-environment`."""
    port = find_free_port()
    url = f"spark://127.0.0.1:{port}"
    environment = spark_environment(
        SPARK_MASTER_OPTS="-Dspark.master.rest.enabled=false",
        SPARK_DAEMON_MEMORY="256m",
        SPARK_DAEMON_JAVA_OPTS=FAST_START_JVM_OPTIONS,
    )
    with ExitStack() as stack:

        def start_daemon(name, class_name, *arguments):
            command = [SPARK_HOME / "bin/spark-class", f"org.apache.spark.deploy.{class_name}", *arguments]
            command += ["--host", "127.0.0.1", "--webui-port", "0"]
            return stack.enter_context(running(command, directory / f"{name}.log", env=environment))

        master = start_daemon("master", "master.Master", "--port", port)
        log = directory / "master.log"
        wait_for(lambda: "ALIVE" in log.read_text(), master, log)
        sizes = ["--cores", 1, "--memory", memory]
        worker_processes = [
            start_daemon(
                f"worker-{index}", "worker.Worker", url, *sizes, "--work-dir", directory / f"worker-{index}"
            )
            for index in range(workers)
        ]
        wait_for(lambda: log.read_text().count("Registering worker") >= workers, master, log)
        yield Cluster(url, worker_processes, archive)


@contextmanager
def running(command, log, **options):
    """Start a process that logs to a file. On exit, kill it and its descendants."""
    with log.open("w") as file:
        process = psutil.Popen(list(map(str, command)), stdout=file, stderr=subprocess.STDOUT, **options)
    try:
        yield process
    finally:
        kill_tree(process)
        process.wait()


def kill_tree(root):
    with suppress(psutil.NoSuchProcess):
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def wait_for(condition, process, log, timeout_seconds=600):
    """Return the first true value of `condition`. Raise if `process` exits or the timeout expires."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        if process.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(
                f"The process exited or timed out. The end of {log}:\n{log.read_text()[-5000:]}"
            )
        time.sleep(0.01)
    return value
