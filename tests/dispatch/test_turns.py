"""Threads that each issue many ops take turns."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import eagerlayout
from tests.lazy import plain


def waits_in(report):
    return [entry for entry in report.entries if entry.detail == "another thread was issuing ops"]


def issue(x, ops, pause=0.0):
    for _ in range(ops):
        y = x * 2
        if pause:
            time.sleep(pause)
    return y


def beside_a_busy_thread(device, work):
    x = plain(device, (8,))
    serve = eagerlayout.enable(issue)
    want = (x * 2).tolist()
    with eagerlayout.explain() as report, ThreadPoolExecutor(2) as pool:
        other = pool.submit(serve, x, *work)
        while not other.done():
            assert serve(x, 500).tolist() == want
    assert other.result().tolist() == want
    assert eagerlayout.stats().launches > 0
    return report


def test_busy_threads_wait_for_each_other_and_both_finish(device, slow_thread):
    slow_thread.test_launch_thread(True, 0)
    assert waits_in(beside_a_busy_thread(device, (20_000,)))


def test_a_thread_with_few_ops_delays_nobody(device, slow_thread):
    slow_thread.test_launch_thread(True, 0)
    assert not waits_in(beside_a_busy_thread(device, (200, 0.001)))


def test_a_thread_that_synchronises_often_stops_waiting(device, slow_thread):
    slow_thread.test_launch_thread(True, 0)
    x, done = plain(device, (8,)), threading.Event()

    @eagerlayout.enable
    def stay_busy():
        while not done.is_set():
            issue(x, 100)

    with eagerlayout.explain() as report, ThreadPoolExecutor(1) as pool:
        other = pool.submit(stay_busy)
        try:
            eagerlayout.enable(issue)(x, 2000)
            for _ in range(20):
                with eagerlayout.enable():
                    y = x + 1 + 1 + 1
        finally:
            done.set()
        other.result()
    assert y.tolist() == (x + 3).tolist()
    assert waits_in(report)
    assert sum(entry.count for entry in waits_in(report) if "add" in entry.op) <= 4
