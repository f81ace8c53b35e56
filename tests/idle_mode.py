"""A dispatch mode that does nothing. It shows what torch itself does otherwise under any mode."""

from torch.utils._python_dispatch import TorchDispatchMode


class IdleMode(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


class OpLog(IdleMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.add(func._opname)
        return func(*args, **(kwargs or {}))
