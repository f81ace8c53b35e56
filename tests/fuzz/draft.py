"""A program being written. It runs in stock eager meanwhile, so each statement can suit its operands."""

import contextlib
import math
import random

import torch

from .eager_faults import StopAtFaults, is_eager_fault

# Larger results are deleted at once: they are slow, or overflow half precision.
MAX_ELEMENTS = 1 << 16
MAX_MAGNITUDE = 2e3

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


class Unsuitable(Exception):
    """No live tensor suits the statement that was drawn."""


def is_float(tensor):
    return tensor.is_floating_point()


def is_image(tensor):
    return is_float(tensor) and tensor.dim() in (3, 4, 5) and tensor.numel() > 0


def has_dims(tensor):
    return tensor.dim() > 0 and tensor.numel() > 0


def _long_dims(tensor):
    return sorted(
        (stride, size) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1
    )


def may_overlap_itself(tensor):
    reach = 0
    for stride, size in _long_dims(tensor):
        if stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def is_dense(tensor):
    span = 1 + sum(stride * (size - 1) for stride, size in _long_dims(tensor))
    return not may_overlap_itself(tensor) and span == tensor.numel()


def share_storage(first, second):
    return first.untyped_storage()._cdata == second.untyped_storage()._cdata


class Draft(random.Random):
    def begin(self, machine, large):
        self.machine = machine
        self.device = machine.names["device"]
        # Whether images are big enough for the thresholds of an unforced run.
        self.large = large
        self.dtype = self.choices(FLOATS, (12, 1, 2, 1) if large else (5, 4, 1, 1))[0]
        self.trains = self.chance(0.4)
        self.statements = []
        self._has_dropped_a_backward = False
        # Runs of statements that write nothing, and so can be run again after their operands have changed.
        self.layers = []
        self.constants = []
        # Tensors whose address has been handed out, so that growing their storage would leave it dangling.
        self.exported = []
        self._count = 0

    def chance(self, probability):
        return self.random() < probability

    def one_of(self, *options):
        return self.choice(options)

    def scalar(self):
        return self.one_of(2, -1, 3, 1, 0, 0.5, -1.5, 0.3, 1.25)

    def dim(self, tensor):
        return self.randrange(-tensor.dim(), tensor.dim())

    def order(self, rank):
        return tuple(self.sample(range(rank), rank))

    def factors(self, count):
        """A shape with `count` elements."""
        shape = []
        for _ in range(self.randrange(5) if count else 0):
            shape.append(self.choice([size for size in range(1, 17) if count % size == 0]))
            count //= shape[-1]
        shape.insert(self.randint(0, len(shape)), count)
        return tuple(shape)

    def tensor(self, name):
        if name not in self.machine.names:
            raise Unsuitable
        return self.machine.names[name]

    def pick(self, *tests):
        """A live tensor and its name. Recent ones are likelier, since they may be pending or hidden."""
        found = [pair for pair in self.machine.tensors().items() if all(test(pair[1]) for test in tests)]
        if not found:
            raise Unsuitable
        results = [pair for pair in found if pair[0].startswith("v")]
        if results and self.chance(0.8):
            return results[-1 - min(int(self.expovariate(0.9)), len(results) - 1)]
        return self.choice(found)

    def only(self, name):
        """The test that picks this tensor."""
        tensor = self.tensor(name)
        return lambda other: other is tensor

    def emit(self, statement):
        differentiates = ".backward(" in statement or "autograd.grad(" in statement
        with StopAtFaults() if differentiates else contextlib.nullcontext():
            problem = self.machine.execute(statement)
        # A dropped backward may have freed part of the draft's graph, which the finished program keeps. So a
        # later backward that fails in the draft could reach the fault in that program.
        if is_eager_fault(problem) or (problem and differentiates and self._has_dropped_a_backward):
            self._has_dropped_a_backward = True
            raise Unsuitable
        self.statements.append(statement)
        return problem is None

    def name(self, prefix="v"):
        self._count += 1
        return f"{prefix}{self._count}"

    def let(self, expression, prefix="v"):
        name = self.name(prefix)
        if not self.emit(f"{name} = {expression}"):
            raise Unsuitable
        tensor = self.tensor(name).detach()
        too_large = tensor.numel() > MAX_ELEMENTS or tensor.dim() > 6
        if too_large or (tensor.numel() and not tensor.float().abs().max() < MAX_MAGNITUDE):
            self.emit(f"del {name}")
            raise Unsuitable
        return name

    def data(self, shape, dtype, positive=False):
        return f"data({self.randrange(1000)}, {tuple(shape)}, {dtype}{', positive=True' * positive})"

    def constant(self, shape, dtype, *, positive=False, learns=True, suffix=""):
        if math.prod(shape) > MAX_ELEMENTS:
            raise Unsuitable
        if learns and self.trains and dtype.is_floating_point and self.chance(0.7):
            suffix += ".requires_grad_()"
        self.constants.append(self.let(self.data(shape, dtype, positive) + suffix, "c"))
        return self.constants[-1]

    def partner(self, tensor, *tests):
        """The name of a tensor that broadcasts to `tensor`'s shape."""

        def fits(other):
            sizes = zip(reversed(other.shape), reversed(tensor.shape), strict=False)
            return other.dim() <= tensor.dim() and all(mine in (1, theirs) for mine, theirs in sizes)

        if self.chance(0.6):
            found = [n for n, t in self.machine.tensors().items() if fits(t) and all(f(t) for f in tests)]
            if found:
                return self.choice(found[-4:])
        shape = [1 if self.chance(0.3) else size for size in tensor.shape[self.one_of(0, 0, 1, 2, 9) :]]
        dtype = tensor.dtype if self.chance(0.9) else self.choice((*FLOATS, torch.int64, torch.bool))
        if len(shape) < 2 or self.chance(0.7):
            return self.constant(shape, dtype)
        order = self.order(len(shape))
        back = tuple(order.index(dim) for dim in range(len(shape)))
        return self.constant([shape[dim] for dim in order], dtype, suffix=f".permute{back}")
