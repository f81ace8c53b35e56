"""Writes programs of one layer on a small hidden input, with operands that no model would give it.

ATen picks a kernel by layout, and its kernels differ in the dtypes, strides and size-1 dimensions that they
reject or misread. Long programs seldom get that far.
"""

import random

from . import machine
from .eager_faults import StopAtFaults, is_eager_fault

FLOATS = ("float32", "bfloat16", "float16", "float64")
# With the share of programs that run in each.
CONTEXTS = {
    "torch.no_grad()": 0.15,
    "torch.autocast(device, torch.bfloat16)": 0.1,
    "torch.backends.cudnn.flags(enabled=False)": 0.2,
}
ENDINGS = (
    "y.backward(data(1, y.shape, y.dtype))",
    "y.backward(data(1, y.shape[::-1], y.dtype).permute(*reversed(range(y.dim()))))",
    "y.backward(data(1, y.shape[-1:], y.dtype).expand_as(y))",
)


class _Layer(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.dtype = self.choice(FLOATS)
        self.dims = self.choice([1, 2, 2, 3, 3])
        self.channels = self.choice([1, 2, 4, 8, 8])
        self.shape = (self.choice([1, 2, 2]), self.channels, *self.sizes([1, 1, 2, 3, 4]))

    def sizes(self, choices):
        return [self.choice(choices) for _ in range(self.dims)]

    def flag(self):
        return self.random() < 0.5

    def tensor(self, shape, dtype, *, trained=True, options=""):
        """Mostly contiguous, but sometimes with gaps, or with one element along its first dimension."""
        first, *rest = shape
        length, view = self.choices(
            [(first, ""), (2 * first, "[::2]"), (1, f".expand({shape})" if trained else f".repeat({first})")],
            [16, 2, 1],
        )[0]
        grad = ".requires_grad_()" if trained and self.random() < 0.7 else ""
        return f"data({self.randrange(1000)}, {(length, *rest)}, torch.{dtype}{options}){view}{grad}"

    def start(self):
        kernel = (self.channels, self.channels, *[1] * self.dims)
        return [
            f"enter(enable(fusion={self.random() < 0.7}))",
            f"image = {self.tensor(self.shape, self.dtype)}",
            f"x = F.conv{self.dims}d(image, data(0, {kernel}, torch.{self.dtype}).div(3))",
        ]

    def vectors(self, length, *, updated=False):
        dtypes = [self.choice([self.dtype, "float32", self.choice(FLOATS)])] * 4
        if self.random() < 0.4:
            other = self.choice(FLOATS)
            for index in self.choice([[0], [1], [0, 1], [2], [3], [2, 3]]):
                dtypes[index] = other
        # When it updates other running statistics, eager's GPU kernel reads and writes out of bounds.
        if updated and (dtypes[2] != dtypes[3] or (dtypes[2] == "float64") != (self.dtype == "float64")):
            dtypes[2:] = [self.dtype] * 2
        statements = [
            f"{name} = {self.tensor((length,), dtype, trained=name in 'wb', options=', positive=True')}"
            for name, dtype in zip("wbmv", dtypes, strict=True)
        ]
        if self.random() < 0.4:
            statements.append(self.choice(["w = None", "b = None", "w = b = None", "m = v = None"]))
        return statements

    def channel_norm(self):
        views = ["x[..., None]", "x[..., None, None, None]", "x.flatten(2)", "x.flatten(2)[..., 0]"]
        x = self.choice(views) if self.random() < 0.2 else "x"
        training = self.flag()
        calls = [
            f"F.batch_norm({x}, m, v, w, b, {training})",
            f"F.instance_norm({x}, m, v, w, b, {training})",
            f"F.group_norm({x}, {self.choice([1, self.channels])}, w, b)",
        ]
        return [*self.vectors(self.channels, updated=training), f"y = {self.choices(calls, [2, 1, 1])[0]}"]

    def row_norm(self):
        row = self.shape[-1:]
        call = self.choice([f"F.layer_norm(x, {row}, w, b)", f"F.rms_norm(x, {row}, w)"])
        return [*self.vectors(*row), f"y = {call}"]

    def convolution(self):
        groups = self.choice([1, self.channels, self.channels, min(2, self.channels)])
        outputs, transposed = groups * self.choice([1, 1, 2, 4]), self.random() < 0.25
        whole, grouped = (self.channels, outputs) if transposed else (outputs, self.channels)
        stride, padding, dilation = self.choice([1, 1, 2]), self.choice([0, 1, 1, 2]), self.choice([1, 1, 2])
        name = f"conv{'_transpose' * transposed}{self.dims}d"
        return [
            f"w = {self.tensor((whole, grouped // groups, *self.sizes([1, 2, 3])), self.dtype)}",
            f"b = {self.tensor((outputs,), self.dtype) if self.flag() else None}",
            f"y = F.{name}(x, w, b, {stride}, {padding}, dilation={dilation}, groups={groups})",
        ]

    def resampling(self):
        size, dims = self.choice([1, 2, 3]), self.dims
        window = f"{size}, {self.choice([1, 2])}, {self.choice([0, size // 2])}, ceil_mode={self.flag()}"
        mode = self.choice(["nearest", "nearest-exact", ("linear", "bilinear", "trilinear")[dims - 1]])
        margins, fill = (
            self.sizes([0, 1]) + self.sizes([0, 1]),
            self.choice(["reflect", "replicate", "constant"]),
        )
        calls = [
            f"F.max_pool{dims}d(x, {window})",
            f"F.avg_pool{dims}d(x, {window}, count_include_pad={self.flag()})",
            f"F.adaptive_avg_pool{dims}d(x, {size})",
            f"F.adaptive_max_pool{dims}d(x, {size})",
            f"F.interpolate(x, size={size}, mode={mode!r})",
            f"F.pad(x, {margins}, {fill!r})",
        ]
        return [f"y = {self.choice(calls)}"]


def _meets_a_fault_of_eagers(program):
    observations = machine.run(program, "cpu", around=StopAtFaults)
    return any(each.kind == "error" and is_eager_fault(each.seen) for each in observations)


def generate_layer(seed, device):
    layer = _Layer(seed)
    kinds = [layer.channel_norm, layer.row_norm, layer.convolution, layer.resampling]
    (kind,) = layer.choices(kinds, [4, 1, 3, 2])
    contexts = [f"enter({context})" for context, share in CONTEXTS.items() if layer.random() < share]
    program = [*contexts, *layer.start(), *kind(), layer.choice(ENDINGS)]
    return program[:-1] if device == "cpu" and _meets_a_fault_of_eagers(program) else program
