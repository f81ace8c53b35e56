"""The programs of each kind that take the most shared memory. Run as a module, it pickles their kernel slots.

It needs a process of its own: the runtime asks only once for each kernel slot's kernel, and here gets none.
"""

import functools
import pickle
import sys
from pathlib import Path

import torch
import torch.nn.functional as F

import eagerlayout
from eagerlayout.ir.program import Kind
from eagerlayout.lowering.trace import Target
from eagerlayout.runtime import process


def leaf(*shape, dtype):
    with eagerlayout.disable():
        return torch.randn(shape).to(dtype).requires_grad_()


def backward(result):
    with eagerlayout.disable():
        gradient = torch.randn_like(result)
    result.backward(gradient)


def layer_norm(width, dtype, rows=64):
    x, residual = (leaf(rows, width, dtype=dtype) for _ in range(2))
    weight, bias = (leaf(width, dtype=dtype) for _ in range(2))
    backward(F.gelu(F.layer_norm(x + residual, [width], weight, bias)))


def scaled_layer_norm(width):
    """Each iteration of its backward kernel loads three bfloat16 rows and two float32 vectors."""
    x = leaf(64, width, dtype=torch.bfloat16)
    weight, bias, scale = (leaf(width, dtype=torch.float32) for _ in range(3))
    backward((F.gelu(F.layer_norm(x, [width], weight, bias)) * scale.detach()).bfloat16() + x)


def softmax(rows, width, dtype):
    x, mask = (leaf(rows, width, dtype=dtype) for _ in range(2))
    backward((x * 0.5 + mask).softmax(-1))


def batch_norm(dtype):
    x, residual = (leaf(4, 16, 16, 64, dtype=dtype).permute(0, 3, 1, 2) for _ in range(2))
    weight, bias = (leaf(64, dtype=dtype) for _ in range(2))
    backward(F.batch_norm(x + residual, None, None, weight, bias, training=True).relu())


@torch.no_grad()
def transposes(dtype):
    a, b, c, d = (leaf(256, 256, dtype=dtype) for _ in range(4))
    return a * b.t() + c.t() * d.t()


@torch.no_grad()
def persistent_transposes(dtype):
    x = leaf(16, 8192, dtype=dtype) * leaf(8192, 16, dtype=dtype).t()
    return x - x.sum(1, keepdim=True)


@torch.no_grad()
def gathers(dtype):
    return leaf(8, 4096, dtype=dtype) * leaf(8, 4096, 2, dtype=dtype)[..., 1] + leaf(4096, dtype=dtype)


@torch.no_grad()
def variance(shape, dim, dtype):
    return (leaf(*shape, dtype=dtype) * leaf(*shape, dtype=dtype)).var(dim)


def convolution(channels, taps, dtype=torch.float16, **options):
    x = leaf(1, channels, 8, 8, dtype=dtype)
    weight = leaf(channels, channels // options.get("groups", 1), taps, taps, dtype=dtype)
    backward(F.conv2d(x, weight, padding=taps // 2, **options))


@torch.no_grad()
def convolution_with_epilogue(channels, dtype=torch.float16):
    x = leaf(1, channels, 8, 8, dtype=dtype)
    residual = leaf(1, 8, 8, channels, dtype=dtype).permute(0, 3, 1, 2)
    weight, bias = leaf(channels, channels, 3, 3, dtype=dtype), leaf(channels, dtype=dtype)
    return F.silu(F.conv2d(x, weight, bias, padding=1) * bias.view(-1, 1, 1) + residual)


def message_passing():
    x, index = leaf(64, 128, dtype=torch.float32), torch.randint(64, (512,))
    backward(torch.zeros(64, 128).index_add_(0, index, x.index_select(0, index) * 2))


PROGRAMS = {
    name: functools.partial(program, *arguments, **options)
    for name, program, arguments, options in [
        ("layer_norm_3072", layer_norm, (3072, torch.bfloat16), {}),
        ("scaled_layer_norm_3072", scaled_layer_norm, (3072,), {}),
        ("layer_norm_2048_float", layer_norm, (2048, torch.float32), {}),
        ("layer_norm_8192_double", layer_norm, (8192, torch.float64), {}),
        ("looped_softmax", softmax, (300, 16384, torch.float32), {}),
        ("batch_norm", batch_norm, (torch.float32,), {}),
        ("transposes", transposes, (torch.float64,), {}),
        ("persistent_transposes", persistent_transposes, (torch.float64,), {}),
        ("gathers", gathers, (torch.float64,), {}),
        ("split_rows", variance, ((4, 65536), 1, torch.float64), {}),
        ("split_columns", variance, ((4096, 64), 0, torch.bfloat16), {}),
        ("dense", convolution, (128, 3), {}),
        ("dense_strided", convolution, (128, 3), {"stride": 2}),
        ("dense_narrow", convolution, (64, 3), {}),
        ("dense_with_epilogue", convolution_with_epilogue, (128,), {}),
        ("grouped", convolution, (72, 3), {"groups": 3}),
        ("message_passing", message_passing, (), {}),
        ("depthwise", convolution, (64, 7, torch.float32), {"groups": 64}),
    ]
}


def main(path):
    Target.on_gpu = True
    torch.backends.mkldnn.enabled = False
    started, keys = process.start(), {}

    def record(slot):
        keys[name].append(list(slot.key))
        slot.install(None)

    started.kernels.compile_now = record
    for name, program in PROGRAMS.items():
        keys[name] = []
        with eagerlayout.enable():
            result = program()
        del result
    keys["multi_tensor"] = [[Kind.BATCH.value, *key] for key in keys["transposes"] + keys["split_columns"]]
    path.write_bytes(pickle.dumps((keys, list(started.primitives.by_id))))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
