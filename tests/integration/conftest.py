import subprocess
import sys
from pathlib import Path

import pytest

from integration.cluster import spark_environment, standalone_cluster

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def package(tmp_path_factory):
    """A directory with Shortlist as installed from its wheel, for the PYTHONPATH of drivers."""
    directory = tmp_path_factory.mktemp("package")
    install = [
        "uv",
        "pip",
        "install",
        "--quiet",
        "--python",
        sys.executable,
        "--no-deps",
        "--target",
        directory,
        ROOT,
    ]
    subprocess.run([sys.executable, "-m", *install], check=True)
    return directory


@pytest.fixture(scope="session")
def cluster(tmp_path_factory, package):
    """Its executors have only the archive, which is packed from the installed wheel."""
    directory = tmp_path_factory.mktemp("cluster")
    archive = directory / "environment.tar.gz"
    pack = [sys.executable, "-m", "shortlist", "pack-environment", archive]
    subprocess.run(pack, env=spark_environment(PYTHONPATH=str(package)), check=True)
    with standalone_cluster(directory, archive) as running_cluster:
        yield running_cluster
