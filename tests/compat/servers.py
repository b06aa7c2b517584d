"""Real servers on loopback, each in a process of its own: Spark Connect, S3 and HDFS."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from integration.cluster import (
    FAST_START_JVM_OPTIONS,
    SPARK_HOME,
    find_free_port,
    running,
    spark_environment,
    wait_for,
)
from shortlist.engines.spark import compat
from shortlist.engines.spark.internals import get_jars_directory
from shortlist.engines.spark.launch.settings import build_launch_arguments

JARS = Path(__file__).parents[2] / "build/jars"
_ICEBERG_VERSIONS = {"3.5": "1.12.0", "4.0": "1.12.0", "4.1": "1.12.0"}  # Later versions have no runtime.
HAS_ICEBERG = compat.SERIES in _ICEBERG_VERSIONS


def get_iceberg_settings(warehouse):
    """Return the settings of an Iceberg catalog named `lake`."""
    runtime = f"iceberg-spark-runtime-{compat.SERIES}_{compat.get_scala_version()}"
    return {
        "spark.jars.packages": f"org.apache.iceberg:{runtime}:{_ICEBERG_VERSIONS[compat.SERIES]}",
        "spark.sql.catalog.lake": "org.apache.iceberg.spark.SparkCatalog",
        "spark.sql.catalog.lake.type": "hadoop",
        "spark.sql.catalog.lake.warehouse": str(warehouse),
    }


@contextmanager
def start_connect_server(directory, settings):
    """Yields the address of a server whose working directory is `directory`."""
    port = find_free_port()
    settings = settings | {
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.connect.grpc.binding.port": str(port),
        "spark.sql.artifact.isolation.enabled": "true",
    }
    arguments = build_launch_arguments(settings, delta=True, brief=True)[:-1]
    main = "org.apache.spark.sql.connect.service.SparkConnectServer"
    command = [SPARK_HOME / "bin/spark-submit", *arguments, "--class", main, "spark-internal"]
    with _start_server(command, port, directory, env=spark_environment(PYSPARK_PYTHON=sys.executable)):
        yield f"sc://127.0.0.1:{port}"


@contextmanager
def start_s3_server(directory):
    """Yields the environment variables that direct every client to this server only."""
    port = find_free_port()
    with _start_server([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port], port, directory):
        yield {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{port}",
            "AWS_ALLOW_HTTP": "true",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }


@contextmanager
def start_hdfs_cluster(directory):
    """Yields the address of Hadoop's own minicluster: a name node and a data node."""
    from py4j.java_gateway import JavaGateway

    packages = [compat.get_hadoop_package("hadoop-client-minicluster"), "junit:junit:4.13.2"]
    packages += ["org.junit.jupiter:junit-jupiter-api:5.10.2", "org.mockito:mockito-core:4.11.0"]
    classpath = os.pathsep.join(map(str, [get_jars_directory() / "*", *map(_fetch_jar, packages)]))
    with (directory / "server.log").open("w") as log:
        gateway = JavaGateway.launch_gateway(
            classpath=classpath,
            javaopts=[*FAST_START_JVM_OPTIONS.split(), "-Xmx512m"],
            die_on_exit=True,
            redirect_stdout=log,
            redirect_stderr=log,
            enable_auth=True,
        )
        try:
            hadoop = gateway.jvm.org.apache.hadoop
            settings = hadoop.conf.Configuration()
            settings.set("hdfs.minidfs.basedir", str(directory / "data"))
            cluster = hadoop.hdfs.MiniDFSCluster.Builder(settings).build()
            yield f"hdfs://127.0.0.1:{cluster.getNameNodePort()}"
        finally:
            gateway.shutdown()
            gateway.java_process.kill()
            gateway.java_process.wait()


def _fetch_jar(package):
    """Return the path of the jar, downloading it once with Spark's Ivy."""
    group, name, version = package.split(":")
    if not (jar := JARS / f"{name}-{version}.jar").exists():
        ivy = ["java", "-jar", next(get_jars_directory().glob("ivy-*.jar")), "-error", "-notransitive"]
        dependency = ["-dependency", group, name, version, "-confs", "default"]
        subprocess.run([*ivy, *dependency, "-retrieve", JARS / "[artifact]-[revision].[ext]"], check=True)
    return jar


@contextmanager
def _start_server(command, port, directory, **options):
    def accepts_connections():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    with running(command, directory / "server.log", cwd=directory, **options) as process:
        wait_for(accepts_connections, process, directory / "server.log")
        yield
