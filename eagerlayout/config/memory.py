"""How much more memory this process and its children may take."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

PROC = Path("/proc")
CGROUPS = Path("/sys/fs/cgroup")

# By the controller's name, which cgroups v2 leaves empty: the file with the limit, and the line of
# memory.stat for memory in use. The page cache does not count, since it gives way.
_NAMES = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


def available_bytes() -> int:
    """The least that the machine, or a cgroup around this process, has left. Zero if Linux does not say."""
    try:
        return max(0, min([1024 * _field(PROC / "meminfo", "MemAvailable:"), *_room_in_cgroups()]))
    except (OSError, ValueError):
        return 0


def _room_in_cgroups() -> Iterator[int]:
    for line in (PROC / "self/cgroup").read_text().splitlines():
        _, controller, path = line.split(":", 2)
        if controller not in _NAMES:
            continue
        limit, used = _NAMES[controller]
        group = Path(path.lstrip("/"))
        for folder in (CGROUPS / controller / each for each in (group, *group.parents)):
            # A container sees only some of the folders, and a limit may be "max".
            with contextlib.suppress(OSError, ValueError):
                yield int((folder / limit).read_text()) - _field(folder / "memory.stat", used)


def _field(path: Path, name: str) -> int:
    found = re.search(rf"^{name} +(\d+)", path.read_text(), re.M)
    if found is None:
        raise ValueError(f"{path} has no {name}")
    return int(found[1])
