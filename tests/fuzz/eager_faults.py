"""Backward kernels that stock eager gets wrong. A program that reaches one has no reference."""

import math

import torch
from torch._prims_common import suggest_memory_format
from torch.utils._python_dispatch import TorchDispatchMode

from eagerlayout.ops.conv.strategy import ONEDNN_BLOCK

aten = torch.ops.aten


class EagerFault(Exception):
    pass


def is_eager_fault(problem):
    """Takes what `Machine.execute` returns."""
    return problem is not None and problem.startswith(EagerFault.__name__)


def _is_channels_last(tensor):
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.dim())
    return last is not None and tensor.is_contiguous(memory_format=last)


def _looks_channels_last(tensor):
    return suggest_memory_format(tensor) != torch.contiguous_format


def _overruns_onednn_workspace(_grad, image, weight, _bias, stride, *options):
    """The channels-last weight gradient of a strided 1x1 convolution of few channels corrupts the heap."""
    *_, wanted = options
    return (
        any(wanted[1:])
        and image.dtype != torch.float64
        and math.prod(weight.shape[2:]) == 1 < math.prod(stride)
        and weight.size(1) < ONEDNN_BLOCK
        and (_looks_channels_last(image) or _looks_channels_last(weight))
    )


def _misreads_a_layout(grad, image, *_):
    """Batch norm reads both in one order if they look alike, but a size-1 dimension can disguise one."""
    return (
        all(each.is_contiguous() or _is_channels_last(each) for each in (grad, image))
        and _looks_channels_last(grad) == _looks_channels_last(image)
        and grad.is_contiguous() != image.is_contiguous()
    )


def _misreads_a_vector(_grad, image, *vectors):
    """Batch norm's channels-last kernel takes the weight and the statistics to be contiguous."""
    is_last = math.prod(image.shape[2:]) == 1 or _is_channels_last(image)
    return is_last and any(isinstance(each, torch.Tensor) and not each.is_contiguous() for each in vectors)


def _saturates_a_sum(_grad, rows, shape, *options):
    """Layer norm sums its parameters' gradients in their own dtype, where a long sum stops growing."""
    *_, wanted = options
    return any(wanted[1:]) and rows.numel() * torch.finfo(rows.dtype).eps > 2 * math.prod(shape)


def _reads_changed_statistics(_grad, _image, _weight, mean, variance, saved_mean, invstd, train, eps, _mask):
    """In eval mode batch norm's contiguous kernel ignores what was saved, and reads the statistics anew."""
    if train or not saved_mean.numel():
        return False
    now = mean.to(saved_mean.dtype), (variance.to(invstd.dtype) + eps).rsqrt()
    return not all(map(torch.allclose, now, (saved_mean, invstd)))


_FAULTS = {
    (aten.convolution_backward.default, "cpu"): [_overruns_onednn_workspace],
    (aten.native_batch_norm_backward.default, "cpu"): [_misreads_a_layout, _misreads_a_vector],
    (aten.native_batch_norm_backward.default, "cuda"): [_reads_changed_statistics],
    (aten.native_layer_norm_backward.default, "cpu"): [_saturates_a_sum],
}


class StopAtFaults(TorchDispatchMode):
    """Raises instead of running such a kernel. Only the call shows the strides that a gradient arrives in."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        for (op, device), faults in _FAULTS.items():
            if op is func and args[0].device.type == device and any(meets(*args) for meets in faults):
                raise EagerFault(func)
        return func(*args, **(kwargs or {}))
