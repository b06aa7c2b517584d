import pytest

from shortlist.errors import InputError
from shortlist.indexing.versions import VersionStore
from shortlist.storage.locations import Location


@pytest.fixture
def version_store(tmp_path):
    return VersionStore(Location.local(tmp_path / "my [index]"))


def add_version(version_store, name):
    with version_store.begin_draft() as draft:
        (draft.directory / "data").write_bytes(name.encode())
        return draft.commit({"name": name})


def list_child_names(version_store):
    return [child.name for child in version_store.root.list_children()]


def test_latest_and_retained_versions_open(version_store):
    for number in range(1, 12):
        add_version(version_store, f"build {number}")
    version_store.prune_versions(3)
    assert version_store.open_version().manifest == {"name": "build 11"}
    assert (version_store.open_version(9).directory / "data").read_bytes() == b"build 9"
    assert list_child_names(version_store) == ["_shortlist_index", "v10", "v11", "v9"]
    with pytest.raises(InputError, match=r"no version 8\. Choose from: 9, 10, 11"):
        version_store.open_version(8)


def test_uncommitted_draft_is_invisible_and_deleted(version_store):
    add_version(version_store, "first")
    with version_store.begin_draft() as draft:
        (draft.directory / "data").write_bytes(b"half")
        assert version_store.open_version().number == 1
    assert list_child_names(version_store) == ["_shortlist_index", "v1"]


def test_overlapping_drafts_keep_their_own_files(version_store):
    with version_store.begin_draft() as slow:
        (slow.directory / "data").write_bytes(b"slow")
        add_version(version_store, "fast")
        version_store.prune_versions(1)
        slow.commit({})
    assert [(version_store.open_version(number).directory / "data").read_bytes() for number in (1, 2)] == [
        b"slow",
        b"fast",
    ]


def test_foreign_directory_is_rejected(version_store):
    (version_store.root / "v1" / "notes").write_bytes(b"mine")
    with pytest.raises(InputError, match="did not write"):
        add_version(version_store, "first")
    with pytest.raises(InputError, match="no index at"):
        version_store.open_version()
    assert list_child_names(version_store) == ["v1"]
