"""Where compiled code is kept between runs.

What is cached gets executed, so it lives only in folders that no other user can write to.
"""

from __future__ import annotations

import contextlib
import os
import stat
import tempfile
import warnings
from pathlib import Path

# Every subfolder that the project creates. The root may be a folder that the user keeps other things in.
KINDS = ("native", "builds", "kernels")

_reported_roots: set[Path] = set()


def root() -> Path:
    """The folder that the user asked for, or the XDG default. It may be missing or unusable."""
    if chosen := os.environ.get("EAGERLAYOUT_CACHE_DIR", "").strip():
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    base = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(base):  # The XDG specification says to ignore a relative path.
        base = os.path.expanduser("~/.cache")
    # With no home folder "~" stays as it is. /nonexistent is the conventional home of such accounts.
    return Path(base if os.path.isabs(base) else "/nonexistent", "eagerlayout")


def directory(kind: str) -> Path | None:
    """A private, writable folder for `kind`, created if need be; None if there is nowhere to write.

    If `root()` is unusable, the folder is under the system's temporary folder, with one warning.
    """
    preferred = root()
    try:
        preferred.mkdir(mode=0o700, parents=True, exist_ok=True)
        return _claim(preferred / kind)
    except OSError as error:
        problem = error
    try:
        folder = _claim(_claim(_temporary_root()) / kind)
    except OSError:
        folder = None
    if preferred not in _reported_roots:
        _reported_roots.add(preferred)
        outcome = f"using {folder.parent} instead" if folder else "nothing will be cached"
        warnings.warn(
            f"eagerlayout: cannot use the cache folder {preferred} ({problem}); {outcome}. "
            "Set EAGERLAYOUT_CACHE_DIR to a writable folder of your own.",
            RuntimeWarning,
            stacklevel=2,
        )
    return folder


def existing(kind: str) -> list[Path]:
    """The folders for `kind` that are safe to read, best first. Creates nothing and never warns.

    Unlike `directory()`, this admits a read-only folder and one of root's, as a container image has.
    """
    folders = [root() / kind]
    with contextlib.suppress(OSError):
        if _is_trusted(_temporary_root()):
            folders.append(_temporary_root() / kind)
    return [folder for folder in folders if _is_trusted(folder)]


def all_existing() -> list[Path]:
    return [folder for kind in KINDS for folder in existing(kind)]


def size(folder: Path) -> int:
    """The bytes under `folder`, which other processes may be changing."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                total += Path(parent, name).lstat().st_size
    return total


def write_atomically(path: Path, data: bytes) -> None:
    """Write a file so that readers see the old content or all of the new. Raises OSError."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.", suffix=".tmp")
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise


def _user() -> int:
    if not hasattr(os, "geteuid"):
        raise OSError("this platform has no POSIX file ownership")
    return os.geteuid()


def _temporary_root() -> Path:
    return Path(tempfile.gettempdir(), f"eagerlayout-{_user()}")


def _is_trusted(folder: Path) -> bool:
    try:
        status = folder.lstat()
        owners = (_user(), 0)
    except OSError:
        return False
    shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return stat.S_ISDIR(status.st_mode) and status.st_uid in owners and not shared


def _claim(folder: Path) -> Path:
    """Make `folder` exist, be ours alone and take writes, or raise OSError."""
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode):
        raise NotADirectoryError(f"{folder} is a symbolic link")
    if status.st_uid != _user():
        raise PermissionError(f"{folder} belongs to another user")
    if status.st_mode & stat.S_IWOTH:  # Closing it now would not vouch for what is already in it.
        raise PermissionError(f"{folder} is writable by every user")
    if status.st_mode & 0o077:
        folder.chmod(status.st_mode & 0o700)
    # Only a real write reveals a full disk or an exhausted quota.
    with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
        probe.write(b"\0")
    return folder
