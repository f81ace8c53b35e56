"""Serves a ResNet-50 from a CUDA graph that the program captures itself."""

import torch

from bench.harness.variants import Variant
from bench.jobs.common import Step, low_precision

CALLS_BEFORE_CAPTURE = 3


def build(variant: Variant, device: torch.device, small: bool) -> Step:
    from torchvision.models import resnet50

    dtype = low_precision(device)
    program = variant.adapt(resnet50().to(device, dtype).eval())
    batch, size = (2, 64) if small else (32, 224)
    images = torch.randn(batch, 3, size, size, device=device).to(dtype)

    @torch.no_grad()
    def forward() -> torch.Tensor:
        return program(images)

    # Captures do not nest, so a variant's own takes the place of the server's.
    return _Replay(forward) if device.type == "cuda" and not variant.captures_graphs else forward


class _Replay:
    """Captures on its first call, so that the capture happens in the variant's scope."""

    def __init__(self, forward: Step) -> None:
        self._forward = forward
        self._graph = torch.cuda.CUDAGraph()
        self._output: torch.Tensor | None = None

    def __call__(self) -> torch.Tensor:
        if self._output is None:
            self._output = self._capture()
        self._graph.replay()
        return self._output

    def _capture(self) -> torch.Tensor:
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(CALLS_BEFORE_CAPTURE):
                self._forward()
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(self._graph):
            return self._forward()
