"""Measures one convolution: in each layout, or with each of the backend's epilogues."""

import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from unittest import mock

import torch

import eagerlayout
from bench.conv_sweep.layers import Layer
from bench.harness.timing import Run, gpu_ms
from bench.harness.trial import Record, Trial

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
SIZES = ("small", "large")
# A layer's small size has this many times fewer images than its large one.
SMALL_BATCH_DIVISOR = 32
IMAGE_CHANNELS = 3


@dataclass
class _SweepTrial(Trial):
    name: str
    layer: Layer

    @property
    def subject(self) -> str:
        return self.name

    def identity(self) -> Record:
        return {"layer": self.name, "shape": asdict(self.layer)}

    def prepare(self) -> Record:
        # Most of the sweep's time goes on cuDNN choosing and loading kernels, which it then remembers.
        for _, runs in self._points():
            for run in runs.values():
                run()
        return {}

    def measure(self) -> Record:
        return {
            "points": [
                point | {f"{name}_ms": gpu_ms(run, self.device) for name, run in runs.items()}
                for point, runs in self._points()
            ]
        }

    def _points(self) -> Iterator[tuple[Record, dict[str, Run]]]:
        """Each configuration, and what to time in it. Tensors are made as they are needed."""
        raise NotImplementedError


@dataclass
class LayoutTrial(_SweepTrial):
    dtypes: list[str]

    def _points(self) -> Iterator[tuple[Record, dict[str, Run]]]:
        small = replace(self.layer, batch=max(1, self.layer.batch // SMALL_BATCH_DIVISOR))
        for dtype in self.dtypes:
            for size, layer in zip(SIZES, (small, self.layer), strict=True):
                point = {"dtype": dtype, "size": size, "batch": layer.batch}
                yield point, self._runs(layer, DTYPES[dtype], point)

    def _runs(self, layer: Layer, dtype: torch.dtype, point: Record) -> dict[str, Run]:
        runs: dict[str, Run] = {}
        layouts = {"contiguous": torch.contiguous_format, "channels_last": layer.channels_last}
        for name, layout in layouts.items():
            x, weight = layer.operands(self.device, dtype, layout)
            forward = partial(torch.convolution, x, weight, None, *layer.arguments)
            output = forward()
            gradient = torch.empty_like(output, memory_format=layout).normal_()
            wanted = [layer.in_channels != IMAGE_CHANNELS, True, False]  # Images need no gradient.
            runs[f"{name}_forward"] = forward
            runs[f"{name}_backward"] = partial(
                torch.ops.aten.convolution_backward, gradient, x, weight, None, *layer.arguments, wanted
            )
            point[f"{name}_backend"] = torch._C._select_conv_backend(x, weight, None, *layer.arguments).name
            if layout == torch.contiguous_format:
                runs["convert_input"] = partial(x.contiguous, memory_format=layer.channels_last)
                runs["convert_weight"] = partial(weight.contiguous, memory_format=layer.channels_last)
            else:
                runs["convert_output"] = output.contiguous
                point["output_is_channels_last"] = output.is_contiguous(memory_format=layout)
        if 1 < layer.groups < layer.in_channels and dtype == torch.bfloat16 and self.device.type == "cuda":
            for direction in ("forward", "backward"):
                runs[f"ours_{direction}"] = partial(_generated, runs[f"channels_last_{direction}"])
        return runs


@dataclass
class EpilogueTrial(_SweepTrial):
    def _points(self) -> Iterator[tuple[Record, dict[str, Run]]]:
        layer = self.layer
        x, weight = layer.operands(self.device, torch.bfloat16, torch.channels_last)
        bias = torch.randn(layer.out_channels, device=self.device, dtype=x.dtype)
        stride, padding, dilation, _, _, groups = layer.arguments
        geometry = (stride, padding, dilation, groups)
        bare = partial(torch.conv2d, x, weight, None, *geometry)
        residual = torch.randn_like(bare())
        runs: dict[str, Run] = {"conv": bare, "pass": residual.relu}
        if self.device.type == "cuda" and groups == 1:
            runs["conv_relu"] = partial(torch.cudnn_convolution_relu, x, weight, bias, *geometry)
            runs["conv_add_relu"] = partial(
                torch.cudnn_convolution_add_relu, x, weight, residual, 1, bias, *geometry
            )
        if layer.kernel == layer.stride == 1:
            rows, columns = x.permute(0, 2, 3, 1).view(-1, layer.in_channels), weight.flatten(1).t()
            runs["mm"] = partial(torch.mm, rows, columns)
            runs["addmm"] = partial(torch.addmm, bias, rows, columns)
            runs["addmm_relu"] = partial(torch._addmm_activation, bias, rows, columns)
        if layer.in_channels != IMAGE_CHANNELS:
            biased = partial(torch.conv2d, x, weight, bias, *geometry)
            runs["ours_relu"] = partial(_generated, lambda: biased().relu())
            runs["ours_add_relu"] = partial(_generated, lambda: (biased() + residual).relu())
            operands = (residual, x, weight, None, *layer.arguments, [True, True, False])
            runs["backward"] = partial(torch.ops.aten.convolution_backward, *operands)
            runs["ours_backward"] = partial(_generated, runs["backward"])
        yield {"dtype": "bf16", "batch": layer.batch}, runs


def _generated(program: Run) -> object:
    with mock.patch.dict(os.environ, EAGERLAYOUT_FORCE="1"), eagerlayout.enable():
        return program()
