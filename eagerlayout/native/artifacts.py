"""Cached build products: named by the hashes of their inputs and their content, and pruned by last use."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from eagerlayout.config import cache
from eagerlayout.native.sources import Files

_KEY_DIGITS = 24
ANY_KEY = "[0-9a-f]" * _KEY_DIGITS


def key(context: Iterable[str], files: Files) -> str:
    digest = hashlib.sha256(repr(list(context)).encode())
    for name, content in sorted(files.items()):
        digest.update(f"\0{name}\0{len(content)}\0".encode())
        digest.update(content)
    return digest.hexdigest()[:_KEY_DIGITS]


def libraries(folder: Path, inputs: str = ANY_KEY) -> list[Path]:
    """The libraries in `folder` that were built from `inputs`, a key. Anything else there is the user's."""
    return sorted(folder.glob(f"{inputs}-{ANY_KEY}.so"))


def store(content: bytes, folder: Path, inputs: str) -> Path:
    """Publish a library. Machines that make different ones of the same inputs do not replace each other's."""
    path = folder / _name(inputs, content)
    cache.write_atomically(path, content)
    return path


def open_intact(path: Path, *, check_owner: bool = True) -> BinaryIO | None:
    """`path`, if it is what `store` wrote under that name. Loading a truncated library kills the process.

    A file in the package needs no check of its owner: whoever can write it can also write the Python code.
    """
    with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
        file = cleanup.enter_context(cache.open_trusted(path) if check_owner else path.open("rb"))
        if path.name == _name(path.name[:_KEY_DIGITS], file.read()):
            cleanup.pop_all()
            return file
    return None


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


def _name(inputs: str, content: bytes) -> str:
    return f"{inputs}-{key([inputs], {'library': content})}.so"
