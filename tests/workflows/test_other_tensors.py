"""Other modes, tensor subclasses, and kinds of tensor that the runtime leaves alone."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils.flop_counter import FlopCounterMode

import eagerlayout
from tests.lazy import hidden, pending, same_as_eager
from tests.networks import classifier, conv, loss_of
from tests.support import CLOSE, assert_same, check


class DispatchLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append((str(func), [arg.stride() for arg in args if isinstance(arg, torch.Tensor)]))
        return func(*args, **(kwargs or {}))


class FunctionLog(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func.__name__)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("ours", ["outer", "inner"])
@pytest.mark.parametrize("kind", [DispatchLog, FunctionLog])
def test_other_mode_sees_eagers_calls(device, kind, ours):
    def program(scope):
        torch.manual_seed(0)
        model, log = classifier(device), kind()
        with scope():
            x = hidden(device)
        outer, inner = (scope(), log) if ours == "outer" else (log, scope())
        with outer, inner:
            model(x * 2).square().sum().backward()
        return log.seen, [parameter.grad for parameter in model.parameters()]

    assert_same(program(eagerlayout.enable), program(contextlib.nullcontext), **CLOSE)


def test_disable_beneath_another_mode_leaves_that_mode_on(device):
    with eagerlayout.enable():
        x = pending(device)
        with DispatchLog() as log:
            with eagerlayout.disable():
                x.neg()
            x.abs()
        pending(device)
    assert [name for name, _ in log.seen] == ["aten.neg.default", "aten.abs.default"]


def test_flop_counter(device):
    def program():
        model, x = classifier(device), hidden(device)
        with FlopCounterMode(display=False) as counter:
            model(x).sum().backward()
        return counter.get_total_flops()

    same_as_eager(program)


def test_fake_mode_takes_a_lazy_tensor(device):
    def program():
        x = hidden(device)
        with FakeTensorMode() as mode:
            result = mode.from_tensor(x)[:, 1:] * 2
        return type(result).__name__, result.stride(), x

    same_as_eager(program)


class Tagged(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner):
        geometry = {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        wrapper = cls._make_wrapper_subclass(
            cls, inner.shape, dtype=inner.dtype, device=inner.device, **geometry
        )
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        inner_args, inner_kwargs = _pytree.tree_map_only(cls, lambda t: t.inner, (args, kwargs or {}))
        result = _pytree.tree_map_only(torch.Tensor, cls, func(*inner_args, **inner_kwargs))
        return return_and_correct_aliasing(func, args, kwargs or {}, result)


@pytest.mark.parametrize("wrap", [lambda x: x.as_subclass(Tagged), Wrapper], ids=["function", "dispatch"])
def test_subclass_flows_through_a_network(device, wrap):
    def program():
        layer = conv(device)
        y = layer(wrap(hidden(device))).tanh() + pending(device)
        y[0].mul_(2)
        (grad,) = torch.autograd.grad(y.square().mean(), layer.weight)
        return [
            (type(t).__name__, vars(t).get("inner", t).detach().as_subclass(torch.Tensor)) for t in (y, grad)
        ]

    check(program, expect={"hidden_convs": lambda count: count > 1}, tolerance=CLOSE)


def test_subclass_writes_to_a_lazy_tensor(device):
    def program():
        target = hidden(device)
        reader = target * 2
        Wrapper(target).add_(pending(device))
        return reader, target

    same_as_eager(program)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_sparse_conversion_and_product(device, layout):
    def program():
        sparse = hidden(device).view(32, 16).relu().to_sparse(layout=layout)
        return (sparse * 2).to_dense(), sparse @ pending(device).view(16, 32) + 1

    same_as_eager(program)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_tensor_shares_the_values_that_it_was_made_from(device):
    def program():
        values = pending(device).flatten()
        sparse = torch.sparse_coo_tensor(torch.arange(512, device=device)[None], values, (512,))
        first = values * 2
        sparse.mul_(3)
        second = values * 2
        values.add_(1)
        third = sparse._values() * 2
        sparse.neg_()
        return first, second, third, sparse.to_dense(), values

    same_as_eager(program)


def test_sparse_gradient_updates_a_borrowed_weight(device):
    def program():
        table = torch.nn.Embedding(8, 4, sparse=True, device=device)
        reader = table.weight.detach() * 2
        (table(torch.tensor([1, 3], device=device)) * 2).square().sum().backward()
        torch.optim.SGD(table.parameters(), lr=0.1).step()
        return reader, table.weight

    check(program, expect="launches")


def test_complex_tensors(device):
    def program():
        pairs = hidden(device).view(2, 128, 2)
        z = torch.view_as_complex(pairs)
        reader = pairs * 2
        z.mul_(1j)
        return reader, pairs, torch.view_as_real(z * 2) + 1, torch.fft.rfft2(hidden(device)).real * 2

    check(program, expect="hidden_convs", tolerance=CLOSE)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_nested_tensors(device, layout):
    def program():
        rows = [hidden(device).view(-1, 4)[:3], pending(device).view(-1, 4)[:5]]
        nested = torch.nested.as_nested_tensor(rows, layout=layout)
        reader = nested.unbind()[0] * 2
        nested.mul_(2)
        return reader, [part + 0 for part in F.linear(nested.relu(), rows[1]).unbind()]

    same_as_eager(program)


def test_meta_tensors(device):
    def program():
        with torch.device("meta"):
            model = classifier("meta")
            loss_of(model, "meta").backward()
        moved = hidden(device).to("meta") * 2
        return [(t.device, t.stride()) for t in (moved, model[0].weight.grad, model[0](moved))]

    same_as_eager(program)


@pytest.mark.filterwarnings("ignore:.*quantize.*")
def test_quantized_and_mkldnn_tensors(forced):
    def program():
        quantized = torch.quantize_per_tensor(hidden("cpu"), 0.5, 0, torch.qint8)
        return quantized.relu().dequantize() + 1, hidden("cpu").to_mkldnn().relu().to_dense() + 1

    same_as_eager(program)
