"""Installed as users install it, in a fresh environment outside the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from integration.cluster import spark_environment
from integration.nightly import Tables

pytestmark = pytest.mark.compat
ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_main_job_runs_on_both_engines(tmp_path, source):
    """The git URL gives the last commit. From the wheel, Shortlist is installed beside an older pyspark."""
    variables = {name: value for name, value in spark_environment().items() if name != "SPARK_HOME"}

    def run_process(*command):
        completed = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert completed.returncode == 0, completed.stderr[-5000:]
        return completed.stdout

    def run_uv(*arguments):
        return run_process(sys.executable, "-m", "uv", "--quiet", *arguments)

    def run_main_job(engine):
        tables = Tables.generate(tmp_path / engine)
        arguments = [*tables.get_arguments("items", "users", "index", "output"), "--summary", "summary.json"]
        run_process(
            ".venv/bin/shortlist", "run", *arguments, *(["--engine", "spark"] if engine == "spark" else [])
        )
        assert json.loads((tmp_path / "summary.json").read_text())["engine"] == engine
        np.testing.assert_array_equal(tables.read_published_ids(), tables.compute_expected_ids())

    run_uv("venv", "--python", sys.executable if source == "git" else ROOT / "build/spark-3.5/bin/python")
    install = ["pip", "install", "--python", ".venv"]
    if source == "git":
        run_uv(*install, "--constraint", ROOT / "constraints.txt", f"shortlist @ git+{ROOT.as_uri()}")
        assert not list(tmp_path.glob(".venv/lib/*/site-packages/pyspark"))
        run_main_job("local")
        run_uv(*install, "--constraint", ROOT / "constraints.txt", f"shortlist[spark] @ git+{ROOT.as_uri()}")
    else:
        run_uv(*install, "pyspark==3.5.10", "pandas<3")
        run_uv("build", "--wheel", "--out-dir", "dist", ROOT)
        run_uv(*install, *tmp_path.glob("dist/*.whl"))
        assert (
            run_process(".venv/bin/python", "-c", "import pyspark; print(pyspark.__version__)") == "3.5.10\n"
        )
        run_process(".venv/bin/shortlist", "compile-kernels")
        variables["NUMBA_CACHE_DIR"] = str(tmp_path / "cache")
        run_main_job("local")
        with pytest.raises(AssertionError, match=r"too new\. Spark 3\.5 needs Java 17 or 21"):
            run_process(".venv/bin/shortlist", "demo", "--engine", "spark")
        variables["JAVA_HOME"] = os.environ["OLD_JAVA"]
    run_main_job("spark")
    assert not list(tmp_path.glob("cache/*.kernel"))
