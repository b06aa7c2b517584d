"""The lock, and runs on other machines. Local processes are killed in `test_faults`."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from shortlist.storage.locations import Location
from shortlist.storage.staging import HEARTBEAT_TIMEOUT_SECONDS, StagingDirectory


@pytest.fixture
def parent_and_prefix(tmp_path):
    return Location.local(tmp_path), "work-"


def test_lock_is_exclusive(parent_and_prefix):
    def hold_lock(name):
        with StagingDirectory.create(*parent_and_prefix) as staging, staging.lock():
            events.append(name)
            time.sleep(0.2)
            events.append(name)

    events = []
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(hold_lock, "abc"))
    assert events[::2] == events[1::2]
    assert parent_and_prefix[0].list_children() == []


@pytest.mark.parametrize(
    ("age", "is_kept"),
    [(HEARTBEAT_TIMEOUT_SECONDS - 60, True), (HEARTBEAT_TIMEOUT_SECONDS + 1, False)],
)
def test_remote_directory_is_kept_until_the_heartbeat_timeout(parent_and_prefix, tmp_path, age, is_kept):
    heartbeat = tmp_path / f"work-{'0' * 32}" / "heartbeat"
    heartbeat.parent.mkdir()
    heartbeat.touch()
    os.utime(heartbeat, (time.time() - age,) * 2)
    with StagingDirectory.create(*parent_and_prefix) as staging, staging.lock():
        assert heartbeat.exists() == is_kept


def test_heartbeat_is_written_in_the_background(parent_and_prefix, monkeypatch):
    monkeypatch.setattr("shortlist.storage.staging.HEARTBEAT_SECONDS", 0.01)
    with StagingDirectory.create(*parent_and_prefix) as staging:
        assert any((staging.directory / "heartbeat").exists() or time.sleep(0.05) for _ in range(600))


def test_deleted_staging_directory_cannot_be_locked(parent_and_prefix):
    with StagingDirectory.create(*parent_and_prefix) as staging:
        staging.directory.delete()
        with pytest.raises(OSError, match="heartbeat timeout"), staging.lock():
            pass
