import dataclasses
import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from eagerlayout.codegen.source import Binary, KernelSource, Parameter
from eagerlayout.compile import toolchain, worker
from eagerlayout.compile.disk_cache import DiskCache
from eagerlayout.config import cache

SOURCE = KernelSource("kernel", "text", (Parameter("x", "*fp32", 16),), 4)
BINARY = Binary("kernel", b"\x7fELF\n" + bytes(range(256)) * 4, 128, 4, 2)


def numbered(number):
    return dataclasses.replace(SOURCE, text=str(number))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("EAGERLAYOUT_CACHE_DIR", str(tmp_path / "cache"))
    return cache.directory("kernels")


def test_an_entry_survives_moving_the_folder(folder, tmp_path, monkeypatch):
    DiskCache("tools").store(SOURCE, 90, BINARY)
    folder.parent.rename(tmp_path / "moved")
    monkeypatch.setenv("EAGERLAYOUT_CACHE_DIR", str(tmp_path / "moved"))
    assert DiskCache("tools").load(SOURCE, 90) == BINARY


@pytest.mark.parametrize(
    "change",
    [
        {"name": "other"},
        {"text": "other"},
        {"num_warps": 8},
        {"parameters": (Parameter("x", "*fp16", 16),)},
        {"parameters": (Parameter("x", "*fp32", 4),)},
    ],
)
def test_every_field_of_the_source_is_in_the_key(change):
    disk = DiskCache("tools")
    disk.store(SOURCE, 90, BINARY)
    assert disk.load(dataclasses.replace(SOURCE, **change), 90) is None


def test_the_target_and_toolchain_are_in_the_key():
    DiskCache("tools").store(SOURCE, 90, BINARY)
    assert DiskCache("tools").load(SOURCE, 80) is None
    assert DiskCache("newer tools").load(SOURCE, 90) is None


def test_the_fingerprint_follows_what_changes_a_cubin(tmp_path, monkeypatch):
    seen = [toolchain.current().fingerprint]
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert toolchain.current().fingerprint == seen[0]

    monkeypatch.setenv("TRITON_PTXAS_PATH", str(tmp_path / "ptxas"))
    seen.append(toolchain.current().fingerprint)
    (tmp_path / "rt.py").write_text("# other helpers")
    monkeypatch.setattr(worker, "RT_PATH", tmp_path / "rt.py")
    seen.append(toolchain.current().fingerprint)
    monkeypatch.setattr(toolchain, "triton_folder", lambda: tmp_path)
    for version in ("3.6.0", "3.8.0"):
        (tmp_path / "__init__.py").write_text(f"__version__ = {version!r}")
        seen.append(toolchain.current().fingerprint)
    assert len(set(seen)) == len(seen)


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?", lambda data: b"not an entry"],
    ids=["empty", "truncated", "altered", "foreign"],
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(folder, damage):
    disk = DiskCache("tools")
    disk.store(SOURCE, 90, BINARY)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert disk.load(SOURCE, 90) is None
    disk.store(SOURCE, 90, BINARY)
    assert disk.load(SOURCE, 90) == BINARY


def test_an_entry_that_others_could_have_written_is_a_miss(folder):
    disk = DiskCache("tools")
    disk.store(SOURCE, 90, BINARY)
    (entry,) = folder.iterdir()
    entry.chmod(0o666)
    assert disk.load(SOURCE, 90) is None


def test_another_kernels_entry_is_a_miss(folder):
    disk = DiskCache("tools")
    for number in range(2):
        disk.store(numbered(number), 90, BINARY)
    first, second = folder.iterdir()
    shutil.copy(first, second)
    assert [disk.load(numbered(number), 90) for number in range(2)].count(None) == 1


def test_the_least_recently_used_entries_are_evicted(folder):
    limit = 8 * len(BINARY.code)
    disk = DiskCache("tools", max_bytes=limit)
    (folder / "notes.txt").touch()
    for number in range(30):
        disk.store(numbered(number), 90, BINARY)
        assert disk.load(numbered(0), 90) == BINARY
        assert cache.size(folder) <= limit
        # Timestamps are too coarse to order such quick steps.
        for entry in folder.iterdir():
            os.utime(entry, (0, entry.stat().st_mtime - 10))
    kept = [number for number in range(30) if disk.load(numbered(number), 90)]
    assert kept == [0, 25, 26, 27, 28, 29]
    assert (folder / "notes.txt").exists()


def test_a_full_disk_keeps_old_entries_and_raises_nothing(monkeypatch):
    def full(path, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    disk = DiskCache("tools")
    disk.store(numbered(0), 90, BINARY)
    monkeypatch.setattr(cache, "write_atomically", full)
    disk.store(numbered(1), 90, BINARY)
    assert [disk.load(numbered(number), 90) for number in range(2)] == [BINARY, None]


def test_a_read_only_folder_is_still_read(monkeypatch):
    DiskCache("tools").store(numbered(0), 90, BINARY)
    monkeypatch.setattr(cache, "directory", lambda kind: None)
    disk = DiskCache("tools")
    disk.store(numbered(1), 90, BINARY)
    assert [disk.load(numbered(number), 90) for number in range(2)] == [BINARY, None]


def test_a_deleted_folder_is_a_miss(folder):
    disk = DiskCache("tools")
    shutil.rmtree(folder)
    disk.store(SOURCE, 90, BINARY)
    assert disk.load(SOURCE, 90) is None


def test_concurrent_writers_never_expose_a_partial_entry(folder):
    def rank(_):
        disk = DiskCache("tools")
        return [disk.store(SOURCE, 90, BINARY) or disk.load(SOURCE, 90) for _ in range(50)]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(rank, range(4))) == [[BINARY] * 50] * 4
    assert len(list(folder.iterdir())) == 1
