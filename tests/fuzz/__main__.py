"""Runs random programs with and without eagerlayout, and prints each one that can tell, shrunk.

A printed program runs in the namespace that tests/fuzz/machine.py gives it.
"""

import argparse
import collections
import contextlib
import functools
import math
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from .compare import Difference, first_difference
from .layers import generate_layer
from .programs import MODES, generate, shrink
from .worker import Crash, Worker, try_seed


class Campaign:
    def __init__(self, options):
        self.options = options
        self.programs = 0
        self.failed = []
        self.counters = collections.Counter()
        self.deadline = time.monotonic() + options.seconds
        write = functools.partial(generate, mode=options.mode, mixes_streams=options.streams)
        write = generate_layer if options.layers else write
        self._write = functools.partial(write, device=options.device)
        self._seeds = iter(range(options.seed, options.seed + options.programs))
        self._lock = threading.Lock()

    def _next_seed(self):
        with self._lock:
            return next(self._seeds, None) if time.monotonic() < self.deadline else None

    def work(self):
        options = self.options
        with contextlib.closing(Worker(options.mode, options.launch_delay)) as worker:
            while (seed := self._next_seed()) is not None:
                try:
                    difference, counters = worker.call(try_seed, self._write, seed, options.device)
                except Crash as crash:
                    difference, counters = Difference("crash", str(crash)), {}
                with self._lock:
                    self.programs += 1
                    self.counters.update(counters)
                    self.failed += [seed] if difference else []
                    shrinks = len(self.failed) <= options.shrink
                if difference:
                    report = self._shrunk(worker, seed, difference) if shrinks else difference.text
                    print(f"seed {seed}: {report}\n", end="", flush=True)

    def _shrunk(self, worker, seed, difference):
        def still_fails(program):
            nonlocal difference
            if time.monotonic() > self.deadline + self.options.grace:
                return False
            try:
                found = worker.call(first_difference, program, self.options.device)
            except Crash as crash:
                found = Difference("crash", str(crash))
            if same := found is not None and found.kind == difference.kind:
                difference = found
            return same

        try:
            program = worker.call(self._write, seed)
        except Crash as crash:
            return f"stock eager crashed while the program was being written: {crash}"
        program = shrink(program, still_fails)
        return "\n    ".join([difference.text, *program])


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--programs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="the first program's; the others count up")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--mode", default="forced", choices=list(MODES))
    parser.add_argument("--layers", action="store_true", help="programs of one layer, with odd operands")
    parser.add_argument("--streams", action="store_true", help="mix in streams, events and CUDA graphs")
    parser.add_argument(
        "--launch-delay",
        type=int,
        metavar="MICROSECONDS",
        help="as for pytest",
    )
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no program after this long")
    parser.add_argument("--grace", type=float, default=20, help="seconds more in which to finish shrinking")
    parser.add_argument("--shrink", type=int, default=20, help="how many failures to shrink and print whole")
    options = parser.parse_args()
    if options.mode == "interpreted" and options.device != "cpu":
        parser.error("kernels are interpreted only on the CPU")
    if options.streams and options.device != "cuda":
        parser.error("streams need --device cuda")

    started, campaign = time.monotonic(), Campaign(options)
    with ThreadPoolExecutor(options.workers) as threads:
        try:
            for job in [threads.submit(campaign.work) for _ in range(options.workers)]:
                job.result()
        finally:
            campaign.deadline = -math.inf
    optimised = any(campaign.counters[name] for name in ("hidden_convs", "launches", "replays", "folds"))
    print(", ".join(f"{name} {count}" for name, count in campaign.counters.items()))
    if not optimised:
        print("nothing was optimised, so nothing was tested")
    print(
        f"{campaign.programs} programs in {time.monotonic() - started:.0f} s, {len(campaign.failed)} failed"
    )
    return 0 if optimised and not campaign.failed else 1


if __name__ == "__main__":
    sys.exit(main())
