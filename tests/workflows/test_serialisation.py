"""Lazy tensors leave the process, or torch, as eager's would."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch

import eagerlayout
from tests.lazy import hidden, pending, pending_on_hidden, same_as_eager
from tests.networks import classifier, loss_of
from tests.support import CLOSE, assert_same, check

each_state = pytest.mark.parametrize("make", [pending, hidden, pending_on_hidden])


def save_and_load(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    file.seek(0)
    return torch.load(file, weights_only=False)


COPIES = {
    "copy": lambda tensors: [copy.copy(tensor) for tensor in tensors],
    "deepcopy": copy.deepcopy,
    "pickle": lambda tensors: pickle.loads(pickle.dumps(tensors)),
    "torch.save": save_and_load,
    "legacy torch.save": lambda tensors: save_and_load(tensors, _use_new_zipfile_serialization=False),
    "dlpack": lambda tensors: [torch.from_dlpack(tensor) for tensor in tensors],
    "dlpack capsule": lambda tensors: [torch.from_dlpack(torch.to_dlpack(tensor)) for tensor in tensors],
    "share_memory_": lambda tensors: [tensor.share_memory_() for tensor in tensors],
}


@each_state
@pytest.mark.parametrize("how", COPIES)
def test_copies_have_eagers_values_strides_and_sharing(device, make, how):
    def program():
        base = make(device)
        reader = base * 2
        whole, part = COPIES[how]([base, base[1, 2:5].mT])
        part.neg_()
        return base + 0, reader, base, whole, part

    same_as_eager(program)


@each_state
@pytest.mark.parametrize("export", [torch.Tensor.numpy, np.asarray, np.from_dlpack], ids=lambda f: f.__name__)
def test_numpy_shares_memory_both_ways(forced, make, export):
    def program():
        tensor = make("cpu")
        array = export(tensor[:, 1:])
        first, reader = array.tolist(), tensor * 2
        array[0] = 5
        tensor.add_(1)
        return first, array.strides, array.tolist(), reader, tensor

    same_as_eager(program)


@each_state
def test_python_sees_the_values(device, make):
    def program():
        numbers = make(device)[1, 2, 3, 1].item(), bool(make(device)[0, 0, 0, 0]), int(make(device).max())
        return numbers, make(device).tolist(), repr(make(device)), f"{make(device)[0, 1, 2, 3]:.1f}"

    same_as_eager(program)


@each_state
def test_safetensors_writes_eagers_bytes(device, make):
    safetensors = pytest.importorskip("safetensors.torch")
    same_as_eager(lambda: safetensors.save({"first": make(device), "second": make(device)[1]}))


def test_training_resumes_from_a_checkpoint(device):
    def start():
        model = classifier(device)
        return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def step(model, optimizer):
        optimizer.zero_grad()
        loss_of(model, device).backward()
        optimizer.step()

    def program():
        first, second = start(), start()
        step(*first)
        for part, state in zip(second, save_and_load([part.state_dict() for part in first]), strict=True):
            part.load_state_dict(state)
        step(*second)
        return second[0].state_dict()

    check(program, expect="hidden_convs", tolerance=CLOSE, repeats=1)


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning", "ignore:This DataLoader will create")
def test_data_loader_workers_read_lazy_tensors(forced, start_method):
    def program(**options):
        torch.manual_seed(0)
        dataset = torch.utils.data.TensorDataset(hidden("cpu"), pending("cpu"))
        return [x * y + 1 for x, y in torch.utils.data.DataLoader(dataset, **options)]

    want = program()
    with eagerlayout.enable():
        got = program(num_workers=1, multiprocessing_context=start_method, timeout=120)
    assert_same(got, want)
