"""Where compiled code is kept between runs.

What is cached gets executed, so it comes only from files and folders that belong to this user or to root, and
that nobody else can write to. Root's cache is open for all to read, since a container image is built as root
and run as someone else. Any other is private.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import tempfile
import warnings
from pathlib import Path
from typing import BinaryIO

# Every subfolder that the project creates. The root may be a folder that the user keeps other things in.
KINDS = ("native", "builds", "kernels")

_PRIVATE, _PUBLIC = 0o700, 0o755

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
    """A folder for `kind` that only this user can write to, created if need be; None if there is none.

    If `root()` is unusable, the folder is under the system's temporary folder. That gives one warning,
    unless `root()` is prebuilt.
    """
    preferred = root()
    try:
        mode = _PUBLIC if _user() == 0 else _PRIVATE
        _create(preferred, mode)
        # Whoever can read the lock in builds/ can hold it.
        return _claim(preferred / kind, _PRIVATE if kind == "builds" else mode)
    except OSError as error:
        problem = error
    try:
        folder = _claim(_claim(_temporary_root(), _PRIVATE) / kind, _PRIVATE)
    except OSError:
        folder = None
    if preferred not in _reported_roots and not (folder and is_prebuilt()):
        _reported_roots.add(preferred)
        outcome = f"using {folder.parent} instead" if folder else "nothing will be cached"
        warnings.warn(
            f"eagerlayout: cannot use the cache folder {preferred} ({problem}); {outcome}. "
            "Set EAGERLAYOUT_CACHE_DIR to a writable folder of your own.",
            RuntimeWarning,
            stacklevel=2,
        )
    return folder


def is_prebuilt() -> bool:
    """Whether `root()` is there for this user to read and not to add to, as a container image's cache is."""
    libraries = root() / "native"
    return (
        all(_is_trusted(root() / kind) for kind in KINDS if os.path.lexists(root() / kind))
        and os.access(libraries, os.R_OK | os.X_OK, effective_ids=True)
        and not os.access(libraries, os.W_OK, effective_ids=True)
    )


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


def open_trusted(path: Path) -> BinaryIO:
    """Open a file that no other user could have written. Raises OSError."""
    # The open file is what is checked: whoever can write to a folder above it can change what `path` means.
    file = open(path, "rb", opener=_open_plain_file)  # noqa: SIM115
    status = os.fstat(file.fileno())
    if not (stat.S_ISREG(status.st_mode) and _is_protected(status)):
        file.close()
        raise PermissionError(errno.EACCES, "another user could have written it", str(path))
    return file


def write_atomically(path: Path, data: bytes) -> None:
    """Write a file so that readers see the old content or all of the new. Raises OSError."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.", suffix=".tmp")
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            os.fchmod(descriptor, 0o644)  # Its folder decides who may read it.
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


def _open_plain_file(path: str, flags: int) -> int:
    """Follows no link, and does not wait on a pipe."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)


def _is_protected(status: os.stat_result) -> bool:
    return status.st_uid in (_user(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _is_trusted(folder: Path) -> bool:
    try:
        status = folder.lstat()
        return stat.S_ISDIR(status.st_mode) and _is_protected(status)
    except OSError:
        return False


def _create(folder: Path, mode: int) -> None:
    """Make what is missing of `folder` and its parents, whatever the umask. What exists keeps its mode."""
    if not folder.parent.exists():
        _create(folder.parent, mode)
    with contextlib.suppress(FileExistsError):
        folder.mkdir(mode)
        _set_mode(folder, mode)


def _set_mode(folder: Path, mode: int) -> None:
    descriptor = _open_plain_file(str(folder), os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fchmod(descriptor, mode)
    finally:
        os.close(descriptor)


def _claim(folder: Path, mode: int) -> Path:
    """Make `folder` exist, be ours and take writes, or raise OSError."""
    folder.mkdir(mode, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode):
        raise NotADirectoryError(f"{folder} is a symbolic link")
    if status.st_uid != _user():
        raise PermissionError(f"{folder} belongs to another user")
    if (
        status.st_mode & stat.S_IWOTH
    ):  # Removing that permission now would not make its present contents safe.
        raise PermissionError(f"{folder} is writable by every user")
    if status.st_mode & 0o077 != mode & 0o077:
        _set_mode(folder, status.st_mode & 0o700 | mode & 0o077)
    # Only a real write reveals a full disk or an exhausted quota.
    with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
        probe.write(b"\0")
    return folder
