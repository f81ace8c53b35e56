"""A process that runs programs, and is replaced when one of them kills or hangs it."""

import faulthandler
import multiprocessing
import os

import torch

import eagerlayout
from eagerlayout.compile.service import KernelService
from eagerlayout.runtime import process

from .compare import first_difference
from .programs import MODES

TIMEOUT_SECONDS = 300  # The first program may have to build the extension.

# The server has imported torch but not started the runtime, which is off in the child of a fork.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torch._dynamo"])


class Crash(Exception):
    pass


def try_seed(write, seed, device):
    """The first difference, if any, and the runtime's counters."""
    eagerlayout.reset_stats()
    return first_difference(write(seed), device), vars(eagerlayout.stats())


def _serve(connection, mode, launch_delay):
    faulthandler.enable()
    os.environ.update(MODES[mode])
    if mode == "replayed":
        KernelService.compile_now = lambda _, slot: slot.install(None)
    if launch_delay is not None:
        process.start().extension.test_launch_thread(True, launch_delay)
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    while True:
        function, arguments = connection.recv()
        connection.send(function(*arguments))


class Worker:
    def __init__(self, mode, launch_delay=None):
        self._options = mode, launch_delay
        self._process = None

    def call(self, function, *arguments):
        if self._process is None:
            self._connection, theirs = _context.Pipe()
            self._process = _context.Process(target=_serve, args=(theirs, *self._options), daemon=True)
            self._process.start()
            theirs.close()
        try:
            self._connection.send((function, arguments))
            if self._connection.poll(TIMEOUT_SECONDS):
                return self._connection.recv()
            problem = f"no answer in {TIMEOUT_SECONDS} s"
        except (EOFError, ConnectionError):
            self._process.join()
            problem = f"the process ended with status {self._process.exitcode}"
        self.close()
        raise Crash(problem)

    def close(self):
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._connection.close()
            self._process = None
