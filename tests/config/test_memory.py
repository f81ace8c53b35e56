import pytest

from eagerlayout.config import memory

V1 = {"memory/memory.limit_in_bytes": "5000\n", "memory/memory.stat": "rss 1\ntotal_rss 2000\n"}
V2 = {
    "job/step/memory.max": "max\n",
    "job/memory.max": "9000\n",
    "job/memory.stat": "anon 2000\nfile 7000\nanon_thp 1\n",
}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/\n", {}, 100 * 1024),
        ("4:memory:/docker/unseen\n1:cpu,cpuacct:/\n", V1, 3000),
        ("0::/job/step\n", V2, 7000),
    ],
    ids=["no limit", "v1 container", "v2 parent"],
)
def test_the_tightest_limit_counts(tmp_path, monkeypatch, membership, files, expected):
    machine = {"meminfo": "MemTotal:  900 kB\nMemAvailable:   100 kB\n", "self/cgroup": membership}
    for name, text in (machine | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "PROC", tmp_path)
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    assert memory.available_bytes() == expected


def test_this_machine_has_some():
    assert memory.available_bytes() > 0
