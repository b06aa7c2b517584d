"""A compiled kernel is reused wherever it is valid, and nowhere else."""

import os
import re
import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import shortlist
from shortlist.ivf.precompile import precompile_kernels
from shortlist.kernels.jit import cache, cpu
from shortlist.kernels.jit.compiler import kernel
from shortlist.kernels.simd import builder as ir

PACKAGE_DIRECTORY = Path(shortlist.__file__).parent
FORBID_COMPILATION = """
import sys
sys.modules["numba.core"] = None  # Importing Numba now fails.
"""
REMOVE_HOME_DIRECTORY = """
import os, pwd
for name in ("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"):
    os.environ.pop(name, None)
pwd.getpwuid = {}.__getitem__  # Raises KeyError, as for a container's arbitrary user id.
"""
RUN_SEARCHES = """
import sys, numpy as np, shortlist
rng = np.random.default_rng(0)
for metric, dtype, width, total_users in (
    ("dot", "f4", 9, None), ("cosine", "f8", 200, 10**6), ("euclidean", "f8", 9, None), ("dot", "f4", 9, 300)
):
    items, users = (rng.normal(size=(count, width)).astype(dtype) for count in (2500, 200))
    index = shortlist.ArrayIndex.build(items, metric=metric, users=users, total_users=total_users)
    index.search(users, index.plan(users, recall=0.8, search="buckets"), exclude=[[1]] * 200)
assert "scipy.linalg" not in sys.modules

import pyarrow as pa
ids = [f"id {number}" for number in range(50)]
exclusions = pa.table({"user_id": ids * 2, "item_id": ids + ids[::-1]})
multi_vector_users = pa.table({"user_id": ids, "vector": rng.normal(size=(50, 2, 4)).tolist()})
items = pa.table({"item_id": ids, "vector": rng.normal(size=(50, 4)).tolist()})
shortlist.recommend(multi_vector_users, items, exclude=exclusions)
"""
RUN_ONE_KERNEL = """
import numpy as np
from shortlist.kernels.quantisation import compute_norms
assert compute_norms(np.ones((1, 16), np.float32)) == 4
"""


def run_python(code, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]


@pytest.fixture
def package_copy(tmp_path):
    ignored = shutil.ignore_patterns("__pycache__", "precompiled")
    return shutil.copytree(PACKAGE_DIRECTORY, tmp_path / "site" / "shortlist", ignore=ignored)


@pytest.fixture
def find_cache_directory(tmp_path, monkeypatch):
    """The uncached lookup, with an unusable NUMBA_CACHE_DIR, and `tmp_path` as the temporary directory."""
    (tmp_path / "file").touch()
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return cache.find_writable_directory.__wrapped__


def test_precompiled_installation_compiles_nothing(package_copy, tmp_path):
    names = {path.name.split("-")[0] for path in precompile_kernels(package_copy / "precompiled").iterdir()}
    sources = "".join(path.read_text() for path in PACKAGE_DIRECTORY.rglob("*.py"))
    assert names >= set(re.findall(r"^@kernel\ndef (\w+)", sources, re.MULTILINE))
    code = FORBID_COMPILATION + RUN_SEARCHES
    run_python(code, PYTHONPATH=package_copy.parent, NUMBA_CACHE_DIR=tmp_path / "empty")


def test_read_only_cache_is_used(tmp_path):
    forbid_writes = "import tempfile; tempfile.TemporaryFile = lambda dir: open('/', 'w')"  # Even for root.
    run_python(
        forbid_writes + FORBID_COMPILATION + RUN_ONE_KERNEL, NUMBA_CACHE_DIR=precompile_kernels(tmp_path)
    )


def test_missing_home_directory_uses_private_temporary_cache(tmp_path):
    run_python(REMOVE_HOME_DIRECTORY + RUN_ONE_KERNEL, TMPDIR=tmp_path)
    [directory] = tmp_path.iterdir()
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700
    run_python(REMOVE_HOME_DIRECTORY + FORBID_COMPILATION + RUN_ONE_KERNEL, TMPDIR=tmp_path)


@pytest.mark.parametrize("defect", ["world-writable", "symlink", "other owner"])
def test_temporary_cache_is_rejected_unless_private(defect, find_cache_directory, tmp_path, monkeypatch):
    directory = find_cache_directory()
    assert directory.parent == tmp_path
    if defect == "world-writable":
        directory.chmod(0o777)
    elif defect == "symlink":
        directory.symlink_to(directory.rename(tmp_path / "target"))
    else:
        other_user_id = os.getuid() + 1
        directory.rename(tmp_path / f"shortlist-{other_user_id}")
        monkeypatch.setattr(os, "getuid", lambda: other_user_id)
    assert find_cache_directory() is None


def test_cache_lookup_works_without_posix_user_ids(find_cache_directory, tmp_path, monkeypatch):
    monkeypatch.delattr(os, "getuid")
    assert find_cache_directory() is None
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    assert find_cache_directory() == tmp_path / "cache"


def test_concurrent_cpu_types_share_cache_and_corrupt_file_is_replaced(tmp_path):
    generic_cpu = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "", "SHORTLIST_PRIMITIVE": ""}

    def run_kernel(variables):
        run_python(RUN_ONE_KERNEL, NUMBA_CACHE_DIR=tmp_path, **variables)

    with ThreadPoolExecutor() as pool:
        list(pool.map(run_kernel, [{}, {}, generic_cpu]))
    assert [path.suffix for path in tmp_path.iterdir()] == [".kernel"] * 2
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:-100] + bytes(100))
    run_python(RUN_ONE_KERNEL, NUMBA_CACHE_DIR=tmp_path)
    run_python(FORBID_COMPILATION + RUN_ONE_KERNEL, NUMBA_CACHE_DIR=tmp_path)


def test_edit_to_indirectly_imported_module_invalidates_kernel(package_copy, tmp_path):
    directory = precompile_kernels(tmp_path / "cache")
    file_count = len(list(directory.iterdir()))
    with (package_copy / Path(ir.__file__).relative_to(PACKAGE_DIRECTORY)).open("a") as source:
        source.write("# An edit.\n")
    run_python(RUN_ONE_KERNEL, PYTHONPATH=package_copy.parent, NUMBA_CACHE_DIR=directory)
    assert len(list(directory.iterdir())) == file_count + 1


def test_each_argument_type_has_its_own_machine_code():
    get_last = kernel(lambda values, step=1: values[len(values) - step, 1])
    matrix = np.arange(12).reshape(3, 4)
    for values in (matrix, matrix.astype(np.float32), np.asfortranarray(matrix), matrix[:, ::2]):
        assert get_last(values) == values[-1, 1]
    assert get_last(matrix, step=2) == 5


def test_only_one_module_imports_private_numba_api():
    paths = PACKAGE_DIRECTORY.rglob("*.py")
    assert len([path for path in paths if "numba.core" in path.read_text()]) == 1


@pytest.mark.parametrize(
    ("triple", "core_features", "expected"),
    [
        ("aarch64-unknown-linux-gnu", ["fp asimd asimddp ssbs"] * 2, ["dotprod"]),  # Graviton 2
        ("aarch64-unknown-linux-gnu", ["fp asimd crc32"], []),  # Graviton 1
        ("aarch64-unknown-linux-gnu", ["fp asimd asimddp", "fp asimd"], []),
        ("arm64-apple-darwin23.1.0", [], ["dotprod"]),
        ("x86_64-apple-darwin23.1.0", [], []),
    ],
)
def test_arm_dot_product_is_detected(triple, core_features, expected, tmp_path, monkeypatch):
    path = tmp_path / "cpuinfo"
    path.write_text("".join(f"processor\t: 0\nFeatures\t: {features}\n\n" for features in core_features))
    monkeypatch.setattr(cpu, "_CPU_INFO_PATH", path)
    assert cpu.detect_unreported_features(triple) == expected
