"""The C++ sources, read once, so that an edit during a build cannot be cached under the wrong hash."""

from __future__ import annotations

import posixpath
import re
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent.parent
PACKAGED = _PACKAGE / "csrc"
CHECKOUT = _PACKAGE.parent / "csrc"

_SUFFIXES = (".cpp", ".h", ".hpp", ".inc")
_LOCAL_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*"([^"]+)"', re.MULTILINE)

# A file's path within csrc/, and its content.
Files = dict[str, bytes]


def folder() -> Path:
    """Where csrc/ is: inside the package in a wheel, beside it in a checkout."""
    return PACKAGED if PACKAGED.is_dir() else CHECKOUT


def read(root: Path) -> Files:
    paths = (path for path in root.rglob("*") if path.suffix in _SUFFIXES and not path.name.startswith("."))
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in sorted(paths)}


def with_includes(name: str, files: Files) -> Files:
    """The file `name` and every one of `files` that it includes, directly or not."""
    found: Files = {}
    pending = [name]
    while pending:
        current = pending.pop()
        if current in files and current not in found:
            found[current] = files[current]
            for included in _LOCAL_INCLUDE.findall(files[current]):
                pending.append(
                    posixpath.normpath(posixpath.join(posixpath.dirname(current), included.decode()))
                )
    return found
