"""`set_enabled()`."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack as modes

import eagerlayout
from tests.idle_mode import IdleMode
from tests.runtime.test_scope import defers, hides
from tests.support import state_of

pytestmark = pytest.mark.usefixtures("forced", "switched_off_afterwards")


def on_a_new_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


def test_it_covers_this_thread_and_later_ones_until_it_is_turned_off():
    for enabled in (True, True, False, False, True):
        eagerlayout.set_enabled(enabled)
        assert (hides(), on_a_new_thread(hides), eagerlayout.is_enabled()) == (enabled,) * 3
        assert len(modes()) == enabled


def test_a_pool_that_is_already_running_follows_it():
    with ThreadPoolExecutor(1) as pool:
        assert not pool.submit(hides).result()
        for enabled in (True, False, True):
            eagerlayout.set_enabled(enabled)
            assert pool.submit(hides).result() == enabled


def test_a_result_outlives_a_worker_that_is_older_than_the_switch(monkeypatch):
    x = torch.randn(8)
    start = threading.Thread.start
    with ThreadPoolExecutor(1) as pool:
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", getattr(start, "__wrapped__", start))
            pool.submit(int).result()
        eagerlayout.set_enabled(True)
        doubled = pool.submit(lambda: x * 2).result()
    assert state_of(doubled) == "pending"
    assert doubled.tolist() == [2 * each for each in x.tolist()]


def test_it_outlasts_the_task_that_set_it():
    """A notebook runs each cell in a task or a coroutine."""

    async def cell(function):
        return function()

    asyncio.run(cell(lambda: eagerlayout.set_enabled(True)))
    assert asyncio.run(cell(hides)) and hides()
    assert asyncio.run(asyncio.to_thread(hides))
    asyncio.run(cell(lambda: eagerlayout.set_enabled(False)))
    assert not modes()


def test_each_call_replaces_the_options_and_blocks_inherit_them():
    eagerlayout.set_enabled(True, layout=False)
    assert (hides(), defers(), on_a_new_thread(hides)) == (False, True, False)
    assert not eagerlayout.enable(hides)()
    assert eagerlayout.enable(layout=True)(hides)()
    eagerlayout.set_enabled(True)
    assert hides()


def test_a_block_that_is_open_overrides_it_and_lends_it_no_options():
    with eagerlayout.disable():
        eagerlayout.set_enabled(True)
        assert not modes()
    assert hides()
    with eagerlayout.enable():
        eagerlayout.set_enabled(False)
        assert hides()
    assert not modes()
    with eagerlayout.enable(layout=False):
        eagerlayout.set_enabled(True)
        assert not hides()
    assert hides()


def test_it_goes_beneath_another_mode():
    with IdleMode() as other:
        eagerlayout.set_enabled(True)
        assert modes()[1:] == [other]
    assert hides()
    with IdleMode() as other:
        eagerlayout.set_enabled(False)
        assert modes() == [other]


def test_turning_it_off_computes_what_is_pending():
    eagerlayout.set_enabled(True)
    doubled = torch.randn(8) * 2
    assert state_of(doubled) == "pending"
    eagerlayout.set_enabled(False)
    assert state_of(doubled) != "pending"


def test_the_variable_overrides_it(monkeypatch):
    monkeypatch.setenv("EAGERLAYOUT", "0")
    eagerlayout.set_enabled(True)
    assert not eagerlayout.is_enabled() and not on_a_new_thread(hides)


def test_a_bad_argument_changes_nothing():
    eagerlayout.set_enabled(True)
    with pytest.raises(TypeError, match="enabled must be True or False"):
        eagerlayout.set_enabled("off")
    with pytest.raises(TypeError, match="unknown option 'fuse'"):
        eagerlayout.set_enabled(False, fuse=False)
    assert hides()
