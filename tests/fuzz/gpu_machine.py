"""A program's streams and CUDA graphs. Its work is totally ordered, so stock eager's results are certain."""

import contextlib
import functools

import torch

from tests.gpu_work import finish_capture

STALL_CYCLES = 2_000_000


def _by_event(make):
    def wait(old, new):
        event = make()
        event.record(old)
        event.wait(new)

    return wait


def _by_polling(old, _new):
    event = old.record_event()
    while not event.query():
        pass


# Each makes the new stream's work follow the old one's, which is current.
WAITS = {
    "wait_stream": lambda old, new: new.wait_stream(old),
    "cuda.Event": _by_event(torch.cuda.Event),
    "torch.Event": _by_event(lambda: torch.Event("cuda")),
    "polling": _by_polling,
    "Stream.synchronize": lambda old, _: old.synchronize(),
    "synchronize": lambda *_: torch.cuda.synchronize(),
    "item": lambda *_: torch.ones((), device="cuda").item(),
}


@functools.cache
def _streams():
    return [torch.cuda.default_stream(), *(torch.cuda.Stream() for _ in range(3))]


class Streams:
    """`execute` runs statements in the program's namespace, and returns the tensors that are then alive."""

    def __init__(self, execute):
        self._execute = execute
        self._current = 0
        self._graphs = []

    def switch(self, index, wait="wait_stream"):
        """The stalls make work that misses its wait lose the race."""
        old, new = _streams()[self._current], _streams()[index]
        torch.cuda._sleep(STALL_CYCLES)
        WAITS[wait](old, new)
        torch.cuda._sleep(STALL_CYCLES)
        torch.cuda.set_stream(new)
        self._current = index

    def warm_up(self, statements):
        """Raises if the host waits for the GPU, which a capture forbids."""
        torch.cuda.set_sync_debug_mode("error")
        try:
            self._execute(statements)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    def capture(self, statements, forked=0):
        """The first `forked` statements run on a stream of their own."""
        graph, branch = torch.cuda.CUDAGraph(), _streams()[-1]
        inputs = [tensor.untyped_storage() for tensor in self._execute([])]
        with torch.cuda.graph(graph):
            origin = torch.cuda.current_stream()
            if forked:
                branch.wait_stream(origin)
                try:
                    with torch.cuda.stream(branch):
                        self._execute(statements[:forked])
                finally:
                    origin.wait_stream(branch)
            alive = self._execute(statements[forked:])
        storages = inputs + [tensor.untyped_storage() for tensor in alive]
        self._graphs.append((graph, [(storage, storage.nbytes()) for storage in storages]))
        if any("dropout" in each for each in statements):
            finish_capture()
        graph.replay()

    def replay(self):
        for graph, storages in self._graphs:
            # A resize frees memory that the graph uses.
            if all(storage.nbytes() == size for storage, size in storages):
                graph.replay()

    @contextlib.contextmanager
    def lending_the_default(self):
        """For other threads, whose current stream is the default one."""
        if own := self._current:
            self.switch(0)
        try:
            yield
        finally:
            if own:
                self.switch(own)

    def close(self):
        if self._current or self._graphs:
            self.switch(0, "synchronize")
        self._graphs.clear()
