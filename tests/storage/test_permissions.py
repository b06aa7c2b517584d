"""Publishing keeps a directory's mode, group and ACLs, and works on a mount point."""

import os
import stat
import struct
import subprocess
from contextlib import suppress
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.oracle import generate_vectors, make_vector_table
from shortlist.errors import InputError
from shortlist.publishing.publish import claim_destination
from storage.publisher import publish_value

RUN_DATE = date(2026, 3, 2)
DEFAULT_ACL = "system.posix_acl_default"
READER_ID = 4321
# user::rwx, user:4321:r-x, group::r-x, mask::r-x, other::---, in the kernel's encoding.
ACL_ENTRIES = [(1, 7, -1), (2, 5, READER_ID), (4, 5, -1), (16, 5, -1), (32, 0, -1)]
ACL = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in ACL_ENTRIES)
GROUP_ID = 4322 if os.geteuid() == 0 else max(os.getgroups(), default=os.getegid())


def create_private_directory(path):
    path.mkdir(exist_ok=True)
    os.chown(path, -1, GROUP_ID)
    path.chmod(0o2750)
    with suppress(AttributeError, OSError):  # Without ACLs, the mode and the group are still checked.
        os.setxattr(path, DEFAULT_ACL, ACL)
    return path


def get_permissions(path):
    has_acl = hasattr(os, "listxattr") and DEFAULT_ACL in os.listxattr(path)
    return stat.S_IMODE(path.stat().st_mode), path.stat().st_gid, has_acl and os.getxattr(path, DEFAULT_ACL)


def assert_tree_is_private(root, expected):
    assert get_permissions(root) == expected
    for path in root.rglob("*"):
        assert (path.stat().st_gid, path.stat().st_mode & stat.S_IRWXO) == (GROUP_ID, 0), path
        if path.is_dir():
            assert get_permissions(path) == expected, path
        elif expected[2]:
            assert struct.pack("<HHi", 2, 5, READER_ID) in os.getxattr(path, "system.posix_acl_access")


@pytest.mark.parametrize(
    ("format", "run_date"), [("parquet", None), ("jsonl", RUN_DATE), ("delta", RUN_DATE)]
)
def test_output_permissions_are_kept_while_staging_and_after(runner, tmp_path, format, run_date):
    output = create_private_directory(tmp_path / "top")
    expected = get_permissions(output)
    rows = pa.record_batch({"user_id": [0]})
    destination = claim_destination(runner, str(output), format, run_date, [])
    with destination.stage_rows(runner.create_frame([rows], rows.schema)) as staged:
        (staging_directory,) = tmp_path.glob("_top.attempt-*")
        assert get_permissions(staging_directory) == expected
        staged.commit({}, None)
    assert_tree_is_private(output, expected)


@pytest.mark.only("local")
def test_a_replaced_date_keeps_its_own_mode(runner, tmp_path):
    publish_value(runner, tmp_path / "top", 1, run_date=RUN_DATE)
    (partition := tmp_path / f"top/run_date={RUN_DATE}").chmod(0o700)
    publish_value(runner, tmp_path / "top", 2, run_date=RUN_DATE)
    assert stat.S_IMODE(partition.stat().st_mode) == 0o700


@pytest.mark.only("local")
@pytest.mark.skipif(os.getegid() == GROUP_ID, reason="needs a second group")
def test_group_that_cannot_be_preserved_is_an_error(runner, tmp_path, monkeypatch):
    def deny_chown(*arguments):
        raise PermissionError

    output = create_private_directory(tmp_path / "top")
    monkeypatch.setattr(os, "chown", deny_chown)
    with pytest.raises(InputError, match=f"belongs to group {GROUP_ID}"):
        claim_destination(runner, str(output), None, None, [])


def test_index_and_auxiliary_file_permissions_are_preserved(shortlist, tmp_path):
    items = tmp_path / "items.parquet"
    pq.write_table(make_vector_table(range(20), generate_vectors(np.random.default_rng(0), 20, 4)), items)
    index = create_private_directory(tmp_path / "index")
    expected = get_permissions(index)
    (summary := tmp_path / "summary.json").touch(0o600)
    assert not shortlist("build-index", "--items", items, "--index", index, "--summary", summary).status
    assert_tree_is_private(index, expected)
    assert (stat.S_IMODE(summary.stat().st_mode), summary.stat().st_size > 0) == (0o600, True)


@pytest.fixture(params=["tmpfs", "bind"])
def mount_point(request, tmp_path, monkeypatch):
    """A real mount where this account may create one, and otherwise a directory that is reported as one."""
    (path := tmp_path / "volume").mkdir()
    (path / "lost+found").mkdir()
    source = ["-t", "tmpfs", "none"] if request.param == "tmpfs" else ["--bind", path]
    try:
        subprocess.run(["mount", *source, path], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        monkeypatch.setattr(os.path, "ismount", lambda candidate: candidate == str(path))
        yield path
    else:
        yield path
        subprocess.run(["umount", "--lazy", path], check=True)


@pytest.mark.only("local")
@pytest.mark.parametrize(("format", "run_date"), [("delta", None), ("parquet", RUN_DATE)])
def test_output_may_be_a_mount_point(runner, mount_point, format, run_date):
    for value in (1, 2):
        destination = publish_value(runner, mount_point, value, format=format, run_date=run_date)
        previous = destination.find_previous()
        assert previous.summary == {"value": value}
        assert previous.open_table().read(["value"]).head(9)["value"].to_pylist() == [value] * 3
    assert not list(mount_point.parent.rglob("*.attempt-*"))


@pytest.mark.only("local")
def test_undated_parquet_on_a_mount_point_fails_before_the_search(runner, mount_point):
    with pytest.raises(InputError, match=r"is a mount point.*subdirectory"):
        claim_destination(runner, str(mount_point), "parquet", None, [])
    assert publish_value(runner, mount_point / "lists", 1).find_previous().summary == {"value": 1}
