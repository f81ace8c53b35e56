"""Gives any tensor's values and strides back in a state that only the runtime can tell apart."""

import pytest
import torch
import torch.nn.functional as F


def _memory_order(tensor):
    return sorted(range(tensor.dim()), key=lambda dim: -tensor.stride(dim))


def _is_dense(tensor):
    if tensor.layout != torch.strided or tensor.numel() == 0:
        return False
    return tensor.permute(_memory_order(tensor)).is_contiguous()


def plain(tensor):
    return tensor


def pending(tensor):
    if tensor.is_complex() or not _is_dense(tensor):
        return tensor
    source = tensor.detach()
    result = source & source if tensor.dtype == torch.bool else source * 1
    return result.as_strided(tensor.shape, tensor.stride()).detach().requires_grad_(tensor.requires_grad)


def hidden(tensor):
    """The output of a convolution that changes nothing. What no convolution can give is left pending."""
    if not tensor.is_floating_point() or not _is_dense(tensor):
        return pending(tensor)
    sizes = [tensor.size(dim) for dim in _memory_order(tensor) if tensor.size(dim) > 1]
    if len(sizes) < 2:
        return pending(tensor)
    batch, channels = sizes[:2] if len(sizes) > 2 else (1, sizes[0])
    image = tensor.detach().as_strided([tensor.numel()], [1]).view(batch, channels, -1, 1)
    # A convolution that needs a gradient runs at once.
    with torch.enable_grad(), pytest.MonkeyPatch.context() as patch:
        # Under oneDNN, one in half precision would keep eager's layout.
        if tensor.element_size() == 2:
            patch.setattr(torch.backends.mkldnn, "enabled", False)
        result = F.conv2d(image, tensor.new_ones(channels, 1, 1, 1).requires_grad_(), groups=channels)
    result = result.detach().contiguous().as_strided(tensor.shape, tensor.stride())
    return result.detach().requires_grad_(tensor.requires_grad)


STATES = (plain, hidden, pending)
