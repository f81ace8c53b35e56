"""The C++ sources, read once, so that an edit during a build cannot be cached under the wrong hash."""

from __future__ import annotations

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent.parent
PACKAGED = _PACKAGE / "csrc"
CHECKOUT = _PACKAGE.parent / "csrc"

_SUFFIXES = (".cpp", ".h", ".hpp", ".inc")

# A file's path within csrc/, and its content.
Files = dict[str, bytes]


def folder() -> Path:
    """Where csrc/ is: inside the package in a wheel, beside it in a checkout."""
    return PACKAGED if PACKAGED.is_dir() else CHECKOUT


def read(root: Path) -> Files:
    paths = (path for path in root.rglob("*") if path.suffix in _SUFFIXES and not path.name.startswith("."))
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in sorted(paths)}
