"""Compiled kernels on disk, shared by a user's processes.

An entry is one file: a checksum, a line of JSON and the code. The checksum covers the key too, so a file
that is damaged or stands under the wrong name is a miss. There are no locks: files appear atomically, and
any of them may vanish at any time. No failure here reaches the caller.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from pathlib import Path

from eagerlayout.codegen.source import Binary, KernelSource
from eagerlayout.config import cache

# One of our kernels takes 5 to 15 KB, so this holds those of many models.
MAX_BYTES = 256 * 2**20
# Eviction lists the whole folder, so it frees this share of the limit, and runs again only once that much has
# been written.
_HEADROOM = 1 / 16

_SUFFIX = ".kernel"
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class DiskCache:
    def __init__(self, fingerprint: str, max_bytes: int = MAX_BYTES) -> None:
        """`fingerprint` identifies the toolchain; entries made by another one are never returned."""
        self._fingerprint = fingerprint
        self._max_bytes = max_bytes
        self._folder = cache.directory("kernels")
        # These include a read-only folder, such as one filled when a container image was built.
        self._readable = cache.existing("kernels")
        # What may be written before the next eviction. Threads race on it, which only shifts that moment.
        self._allowance = 0

    def load(self, source: KernelSource, capability: int) -> Binary | None:
        filename = self._filename(source, capability)
        return next(filter(None, (_read(folder / filename) for folder in self._readable)), None)

    def store(self, source: KernelSource, capability: int, binary: Binary) -> None:
        if self._folder is None:
            return
        path = self._folder / self._filename(source, capability)
        header = {name: value for name, value in vars(binary).items() if name != "code"}
        body = json.dumps(header).encode() + b"\n" + binary.code
        with contextlib.suppress(OSError):
            cache.write_atomically(path, _checksum(path, body) + body)
        self._allowance -= _CHECKSUM_BYTES + len(body)
        if self._allowance < 0:
            self._allowance = int(self._max_bytes * _HEADROOM)
            _evict(self._folder, self._max_bytes - self._allowance)

    def _filename(self, source: KernelSource, capability: int) -> str:
        key = f"{self._fingerprint} {capability} {source.digest}"
        return hashlib.sha256(key.encode()).hexdigest() + _SUFFIX


def _checksum(path: Path, body: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + body).digest()


def _read(path: Path) -> Binary | None:
    try:
        with cache.open_trusted(path) as file:
            entry = file.read()
    except OSError:
        return None
    checksum, body = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    if checksum != _checksum(path, body):
        return None
    # The modification time records the last use, since many mounts keep no access times.
    with contextlib.suppress(OSError):
        os.utime(path)
    header, _, code = body.partition(b"\n")
    return Binary(code=code, **json.loads(header))


def _evict(folder: Path, kept_bytes: int) -> None:
    """Removes the least recently used entries, until at most `kept_bytes` remain."""
    entries = []
    with contextlib.suppress(OSError), os.scandir(folder) as files:
        for file in files:
            # Not only at the end: a killed writer leaves a temporary file named after its entry.
            if _SUFFIX in file.name:
                with contextlib.suppress(OSError):
                    status = file.stat()
                    entries.append((status.st_mtime_ns, status.st_size, file.path))
    for _, size, path in sorted(entries, reverse=True):
        kept_bytes -= size
        if kept_bytes < 0:
            with contextlib.suppress(OSError):
                os.unlink(path)
