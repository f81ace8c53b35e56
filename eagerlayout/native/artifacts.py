"""Cached build products: named by the hash of their inputs, sealed against damage, pruned by last use."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from eagerlayout import cache
from eagerlayout.native.sources import Files

_SEAL_BYTES = hashlib.sha256().digest_size
_KEY_DIGITS = 24


def key(context: Iterable[str], files: Files) -> str:
    digest = hashlib.sha256(repr(list(context)).encode())
    for name, content in sorted(files.items()):
        digest.update(f"\0{name}\0{len(content)}\0".encode())
        digest.update(content)
    return digest.hexdigest()[:_KEY_DIGITS]


def entries(folder: Path, suffix: str) -> Iterable[Path]:
    """What is named by a key in `folder`. Anything else there is the user's."""
    return folder.glob("[0-9a-f]" * _KEY_DIGITS + suffix)


def store(built: Path, path: Path) -> None:
    """Publish `built` as `path`, with a checksum after its last byte, where the loader ignores it."""
    content = built.read_bytes()
    cache.write_atomically(path, content + _seal(path, content))


def is_intact(path: Path) -> bool:
    """Whether `path` is what `store` wrote under that name. Loading a truncated library kills the process."""
    try:
        content = path.read_bytes()
    except OSError:
        return False
    return content[-_SEAL_BYTES:] == _seal(path, content[:-_SEAL_BYTES])


def mark_used(path: Path) -> None:
    with contextlib.suppress(OSError):  # The cache may be read-only.
        os.utime(path)


def prune(paths: Iterable[Path], count: int) -> None:
    """Keep the `count` most recently used of `paths`."""
    used_at = {}
    for path in paths:
        with contextlib.suppress(OSError):
            used_at[path] = path.stat().st_mtime_ns
    for path in sorted(used_at, key=lambda path: -used_at[path])[count:]:
        remove(path)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(OSError):
            path.unlink()


def _seal(path: Path, content: bytes) -> bytes:
    digest = hashlib.sha256(path.name.encode())
    digest.update(content)
    return digest.digest()
