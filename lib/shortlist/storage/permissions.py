"""POSIX permissions of local directories: the mode, the owner, the group and, on Linux, the ACLs."""

import os
import stat
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

_ACCESS_ACL = "system.posix_acl_access"
_DEFAULT_ACL = "system.posix_acl_default"


@dataclass(frozen=True)
class Permissions:
    mode: int
    user_id: int
    group_id: int
    access_acl: bytes | None
    default_acl: bytes | None

    @classmethod
    def from_path(cls, path: str | Path) -> Self:
        status = os.stat(path)
        acls = (_read_acl(path, name) for name in (_ACCESS_ACL, _DEFAULT_ACL))
        return cls(stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid, *acls)

    def apply_to_path(self, path: str | Path) -> None:
        """If the group cannot be set, the path's current group gets at most the permissions of others."""
        current = self.from_path(path)
        mode = self.mode
        if current.user_id != self.user_id:
            with suppress(OSError):  # Only root can change an owner.
                os.chown(path, self.user_id, -1)
        if current.group_id != self.group_id:
            try:
                os.chown(path, -1, self.group_id)
            except OSError:
                mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
        _write_acl(path, _ACCESS_ACL, self.access_acl)
        _write_acl(path, _DEFAULT_ACL, self.default_acl)
        if stat.S_IMODE(os.stat(path).st_mode) != mode:
            os.chmod(path, mode)


def list_tree(directory: str) -> set[Path]:
    return set(Path(directory).rglob("*"))


def inherit_permissions(root: str, existing_paths: Container[Path] = ()) -> None:
    """Give `root` and all under it, except `existing_paths`, the group and default ACL of their directory.

    The kernel does that for a setgid directory, but Hadoop's local file system then overwrites the mode.
    """
    for path in [Path(root), *sorted(list_tree(root))]:
        if path not in existing_paths and not path.is_symlink():
            with suppress(OSError):  # Another account's file, or a file system without permissions.
                _inherit_from_parent(path)


def _inherit_from_parent(path: Path) -> None:
    parent = Permissions.from_path(path.parent)
    current = Permissions.from_path(path)
    if current.group_id != parent.group_id:
        os.chown(path, -1, parent.group_id)
    if parent.default_acl:
        _write_acl(path, _ACCESS_ACL, parent.default_acl)
        current = Permissions.from_path(path)  # Setting the ACL sets the mode.
    elif not parent.access_acl and not parent.mode & stat.S_IRWXO:
        current = replace(current, mode=current.mode & ~stat.S_IRWXO)
    if path.is_dir():
        replace(
            current, mode=current.mode | parent.mode & stat.S_ISGID, default_acl=parent.default_acl
        ).apply_to_path(path)
    else:
        os.chmod(path, current.mode & 0o666)


def _read_acl(path: str | Path, name: str) -> bytes | None:
    if hasattr(os, "getxattr"):
        with suppress(OSError):  # There is no such ACL, or the file system has none.
            return os.getxattr(path, name)
    return None


def _write_acl(path: str | Path, name: str, acl: bytes | None) -> None:
    if acl == _read_acl(path, name):
        return
    if acl is None:
        os.removexattr(path, name)
    else:
        os.setxattr(path, name, acl)
