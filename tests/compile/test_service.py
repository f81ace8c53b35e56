"""From a new kernel slot to its kernel: in the background, at once, from the disk, or not at all."""

import shutil
import warnings

import pytest
import torch

import eagerlayout
from eagerlayout.codegen.triton import loops
from eagerlayout.config import cache
from eagerlayout.runtime import process
from tests.processes import run_python
from tests.support import EXACT, assert_same, check


def chain(x, length):
    """Each length is a structure of its own, and no other test uses these."""
    for _ in range(length):
        x = (x * 3).floor().neg()
    return x


@pytest.mark.gpu
def test_ops_replay_until_their_kernel_is_ready():
    x = torch.randn(4096, device="cuda")
    with eagerlayout.enable():
        first = chain(x, 5)
    assert (eagerlayout.stats().replays, eagerlayout.stats().launches) == (1, 0)
    assert_same(first, chain(x, 5), **EXACT)
    eagerlayout.wait_for_kernels()
    check(lambda: chain(x, 5), expect={"launches": 1, "replays": 0}, tolerance=EXACT)


@pytest.mark.gpu
def test_deterministic_mode_compiles_at_once():
    x = torch.randn(20000, 64, device="cuda")
    torch.use_deterministic_algorithms(True)
    try:
        with eagerlayout.enable():
            first, second = chain(x, 6).sum(0), chain(x, 6).sum(0)
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(first, second)
    assert (eagerlayout.stats().replays, eagerlayout.stats().launches) == (0, 2)


def test_a_failure_warns_once_and_replays_for_good(device, monkeypatch):
    attempts = []

    def fail(*arguments):
        attempts.append(arguments)
        raise ValueError("planted")

    monkeypatch.setattr(loops, "generate", fail)
    monkeypatch.setattr(process.start().kernels, "_warned", False)
    x = torch.randn(4096, device=device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for length in (7, 8, 7, 8):
            with eagerlayout.enable():
                got = chain(x, length)
            assert_same(got, chain(x, length), **EXACT)
    assert ["did not compile" in str(each.message) for each in caught] == [True]
    assert (len(attempts), eagerlayout.stats().replays, eagerlayout.stats().launches) == (2, 4, 0)


@pytest.mark.gpu
def test_a_second_process_compiles_nothing(tmp_path):
    process.start()
    for folder in cache.existing("native"):
        shutil.copytree(folder, tmp_path / "native", dirs_exist_ok=True)
    script = """
        import eagerlayout
        from tests.networks import classifier, images

        model, x = classifier("cuda"), images("cuda")
        for _ in range(3):
            with eagerlayout.enable():
                model(x).square().mean().backward()
            eagerlayout.wait_for_kernels()
        print(eagerlayout.stats().kernels_compiled, eagerlayout.stats().launches)
    """
    runs = [run_python(script, EAGERLAYOUT_CACHE_DIR=tmp_path).stdout.split() for _ in range(2)]
    (cold, _), (warm, launches) = ([int(word) for word in words] for words in runs)
    assert cold > 0 and warm == 0 and launches > 0
