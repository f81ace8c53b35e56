"""The pool's promises: nothing overlaps a measurement, memory is rationed, and a failure costs one trial."""

import os
import time
from dataclasses import dataclass

import torch

from bench.harness.pool import Pool
from bench.harness.trial import Trial

CPU = torch.device("cpu")


@dataclass
class Scripted(Trial):
    name: str

    @property
    def subject(self):
        return self.name

    def identity(self):
        return {"name": self.name}

    def expected_bytes(self):
        return 2

    def prepare(self):
        if self.name == "raises":
            raise ValueError("bad shape")
        if self.name == "crashes":
            os._exit(3)
        return {"prepare": self._interval()}

    def measure(self):
        return {"measure": self._interval()}

    def _interval(self):
        start = time.monotonic()
        time.sleep(0.05)
        return start, time.monotonic()


def test_measurements_take_turns_and_preparations_fit_in_memory(monkeypatch):
    monkeypatch.setattr(Pool, "_memory_budget", lambda *_: 3)
    with Pool(CPU, 2) as pool:
        records = list(pool.run([Scripted(CPU, name) for name in "abc"], timeout_s=120))

    assert [record["name"] for record in records] == ["a", "b", "c"]
    moments = [
        t for span in sorted(r[phase] for r in records for phase in ("prepare", "measure")) for t in span
    ]
    assert moments == sorted(moments)


def test_a_failure_costs_one_trial():
    with Pool(CPU, 2) as pool:
        records = list(
            pool.run([Scripted(CPU, name) for name in ("raises", "crashes", "fine")], timeout_s=120)
        )

    assert [record.get("failure") for record in records] == [
        "prepare: ValueError: bad shape",
        "prepare: the worker died with exit code 3",
        None,
    ]


def test_a_silent_worker_is_given_up_on():
    with Pool(CPU, 1) as pool:
        (record,) = pool.run([Scripted(CPU, "slow to start")], timeout_s=0.001)

    assert record["failure"] == "load: no answer in 0.001 s"
