"""Reads and writes float32 memory by its address alone, as a foreign kernel does."""

import ctypes

import torch


class _GpuSpan:
    def __init__(self, address, count):
        self.__cuda_array_interface__ = {
            "shape": (count,),
            "typestr": "<f4",
            "data": (address, False),
            "version": 2,
        }


def _span(address, count, device):
    assert address, "the tensor has no memory"
    if torch.device(device).type == "cuda":
        return torch.as_tensor(_GpuSpan(address, count), device=device)
    return torch.frombuffer((ctypes.c_float * count).from_address(address), dtype=torch.float32)


# Unlike `eagerlayout.disable()`, this flushes nothing, so only the barriers stand between test and runtime.
_unseen = torch._C._DisableTorchDispatch


# As a C++ library asks for it: no wrapper sees the call.
native_address = torch._C.TensorBase.data_ptr


def read_floats(address, count, device):
    with _unseen():
        return _span(address, count, device).clone()


def write_floats(address, values, device):
    with _unseen():
        _span(address, len(values), device).copy_(torch.tensor(values, dtype=torch.float32))
