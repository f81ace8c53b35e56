"""Calls that torch would take down a wrong or a slow path under a mode."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.profiler import ProfilerActivity, profile
from torch.utils import _pytree

import eagerlayout
from tests.support import CLOSE, EXACT, check, raised, state_of

CHECKED_PUT = "aten::index_put_"


def count_calls(program, op):
    with eagerlayout.enable(launch_thread=False), profile(activities=[ProfilerActivity.CPU]) as profiler:
        program()
    return sum(event.name == op for event in profiler.events())


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((4,), torch.float64), ((4,), torch.bfloat16), ((3, 1), torch.float32), ((5, 1, 1, 4), torch.float32)],
    ids=str,
)
def test_a_bias_neither_promotes_nor_broadcasts_the_result_of_linear(device, shape, dtype, context):
    x, weight = torch.randn(2, 8, 3, device=device), torch.randn(4, 8, device=device, requires_grad=True)
    bias = torch.randn(shape, dtype=dtype, device=device)

    @context()
    def program():
        pending = (x * 2).mT
        return raised(lambda: F.linear(pending, weight, bias)) or F.linear(pending, weight, bias)

    check(program, expect="launches", tolerance=CLOSE)


def test_linear_stays_optimised_when_autocast_evens_its_dtypes(device):
    x, bias = torch.randn(2, 8, 3, device=device), torch.randn(4, device=device)
    weight = torch.randn(4, 8, dtype=torch.bfloat16, device=device)
    with eagerlayout.enable(), torch.autocast(device, torch.bfloat16):
        y = F.linear(x.mT, weight, bias)
        assert (state_of(y), y.dtype) == ("pending", torch.bfloat16)


@pytest.mark.parametrize("create_graph", [False, True])
def test_the_backward_of_indexing_does_not_check_its_indices_again(device, create_graph):
    table = torch.randn(5, 3, 2, device=device, requires_grad=True)
    rows, mask = torch.tensor([4, -1, 0, 4], device=device), torch.tensor([True, False, True], device=device)

    def program():
        picks = [(table * 2)[rows], table[:, mask], table[rows, :, rows % 2]]
        return [torch.autograd.grad(each.square().sum(), table, create_graph=create_graph) for each in picks]

    check(program, expect="launches", tolerance=CLOSE)
    assert count_calls(program, CHECKED_PUT) == 3 * create_graph


def test_a_hook_on_that_node_still_has_its_indices_checked(forced):
    def hook(grad):
        torch.zeros(2).index_put((torch.tensor([1]),), grad, accumulate=True)

    def program():
        picked = torch.ones(3, requires_grad=True)[torch.tensor([2])]
        picked.register_hook(hook)
        picked.sum().backward()

    assert (count_calls(program, CHECKED_PUT), count_calls(program, "aten::_index_put_impl_")) == (1, 2)
    assert eagerlayout.stats().replays > 0


def test_indices_of_a_subclass_see_eagers_ops(forced):
    seen = []

    class Spy(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

        @classmethod
        def __torch_dispatch__(cls, op, types, args, kwargs=None):
            seen.append(op)
            return op(*_pytree.tree_map_only(Spy, lambda _: rows, args), **(kwargs or {}))

    rows, table = torch.tensor([2, 0]), torch.randn(3, requires_grad=True)

    def program():
        seen.clear()
        picked = (table * 2)[torch.Tensor._make_wrapper_subclass(Spy, (2,), dtype=torch.int64)]
        return torch.autograd.grad(picked.sum(), table), [str(op) for op in seen]

    check(program, expect="replays")


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_batch_norm_of_a_lazy_tensor_goes_straight_to_its_kernel(device, training, context):
    # cuDNN takes no bfloat16.
    x = torch.randint(-4, 5, (2, 3, 4, 4), device=device, dtype=torch.bfloat16)
    original = nn.BatchNorm2d(3, device=device).train(training)

    def program():
        norm = copy.deepcopy(original)
        with context():
            y = norm(x * 2)
        return y, type(y.grad_fn).__name__, norm.running_mean, norm.running_var

    check(program, expect="launches", tolerance={"rtol": 2**-7, "atol": 1e-4})
    assert not count_calls(program, "aten::_batch_norm_impl_index")


@pytest.mark.parametrize("odd", [None, torch.ones(4), torch.ones(1, 3), torch.ones(3).double()], ids=str)
@pytest.mark.parametrize("position", range(4))
def test_batch_norm_with_an_odd_vector_does_as_eager(forced, position, odd):
    x, vectors = torch.randn(2, 3, 4, 4), [torch.ones(3) for _ in range(4)]
    vectors[position] = odd

    def program():
        def normalise():
            return torch.batch_norm(x * 2, *vectors, False, 0.1, 1e-5, True)

        return x * 3, raised(normalise) or normalise()

    check(program, expect="replays", tolerance=CLOSE)


def as_linear_sees_it(y):
    return y, y._is_view(), y._version if not y.is_inference() else None, y._is_view() and y._base.shape


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("rows", [(3,), (1, 1), (2, 3), (2, 1, 3)], ids=str)
def test_linear_without_grad_makes_no_views_of_its_arguments(device, rows, has_bias, context):
    x, layer = torch.randn(2, *rows, 8, device=device), nn.Linear(8, 5, has_bias, device=device)
    by_columns = torch.randn(9, 6, device=device)[1:, 1:].t()

    @context()
    def program():
        inputs, weights = (x[1], (x * 2)[1]), (layer.weight, layer.weight * 2, by_columns)
        return [as_linear_sees_it(F.linear(x, weight, layer.bias)) for x in inputs for weight in weights]

    check(program, expect="launches", tolerance=EXACT)
    assert not count_calls(program, "aten::t")


def test_linear_keeps_the_derivatives_of_each_argument(device):
    arguments = [torch.randn(shape, device=device) for shape in [(2, 3, 8), (5, 8), (5,)]]

    def program():
        results = []
        for position, argument in enumerate(arguments):

            def linear(value, position=position):
                return F.linear(*arguments[:position], value * 2, *arguments[position + 1 :])

            leaf = argument.clone().requires_grad_()
            results.append(torch.autograd.grad(linear(leaf).square().sum(), leaf))
            with torch.no_grad(), forward_ad.dual_level():
                dual = forward_ad.make_dual(argument, torch.ones_like(argument))
                results.append(forward_ad.unpack_dual(linear(dual)).tangent)
            results.append(torch.vmap(linear)(argument.expand(2, *argument.shape)))
        return results

    check(program, expect="launches", tolerance=CLOSE)


@torch.no_grad()
def test_linear_without_grad_raises_eagers_errors(device):
    x, weight, freed = (torch.randn(shape, device=device) for shape in [(2, 3, 8), (5, 8), (5, 8)])
    freed.untyped_storage().resize_(0)

    def program():
        weights = [weight[:, 1:], weight.double(), weight[None], weight.to("meta"), freed]
        return x * 2, [raised(lambda each=each: F.linear(x * 2, each)) for each in weights]

    check(program, expect="launches")


@pytest.mark.parametrize("step", [0, 2])
@torch.no_grad()
def test_linear_adds_a_strided_bias_after_rounding_as_eager_does(device, step):
    x, weight, bias = (torch.randn(shape, device=device).bfloat16() for shape in [(2, 3, 64), (33, 64), 66])
    bias = bias.as_strided((33,), (step,))

    def program():
        y = F.linear(x * 2, weight, bias)
        return y, y._is_view()

    check(program, expect="launches", tolerance=EXACT)


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_cast_without_grad_goes_straight_to_the_interceptor(device, context):
    x = torch.randn(3, 4, device=device)

    @context()
    def program():
        casts = [x.t().bfloat16(), (x * 2)[:, ::2].double(), x.to(torch.int32, copy=True), x.float()]
        return x, casts, [each.is_inference() for each in casts]

    check(program, expect="launches", tolerance=EXACT)
    with eagerlayout.enable(), context(), profile(activities=[ProfilerActivity.CPU]) as profiler:
        assert state_of(x.bfloat16()) == "pending"
    assert [event.name for event in profiler.events() if event.name.startswith("aten::")] == ["aten::to"]


@pytest.mark.parametrize("key", ["", "Autograd"])
@pytest.mark.parametrize("op", ["linear", "matmul", "batch_norm"])
def test_a_shortcut_never_skips_the_programs_own_kernel(device, aten_library, op, key):
    x, weight, vector = (torch.randn(shape, device=device) for shape in [(2, 3, 8), (5, 8), 3])

    @torch.no_grad()
    def program():
        # cuDNN takes no bfloat16.
        normalised = F.batch_norm((x * 2).bfloat16(), vector, vector.abs(), vector, vector)
        return F.linear(x * 2, weight), normalised.shape

    aten_library.impl(op, lambda input, *rest: input[0] + 1, key + device.upper())
    check(program, expect="launches", tolerance=CLOSE)


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ["svdvals", "eigvals", "eigvalsh"])
def test_a_spectrum_is_computed_without_its_vectors(device, name, context):
    x = torch.randn(64, 64, device=device)

    @context()
    def program():
        return getattr(torch.linalg, name)(x + x.mT)

    # The routines that also compute vectors round differently.
    with eagerlayout.explain() as report:
        check(program, expect="launches", tolerance=EXACT)
    assert any(entry.op == f"aten::linalg_{name}" for entry in report.entries)


@pytest.mark.parametrize("name", ["svdvals", "eigvalsh"])
def test_a_spectrum_can_be_differentiated_and_mapped(device, name):
    x = torch.randn(3, 5, 5, device=device, dtype=torch.float64, requires_grad=True)

    def loss(matrix):
        return getattr(torch.linalg, name)(matrix + matrix.mT).square().sum()

    def program():
        (first,) = torch.autograd.grad(loss(x), x, create_graph=True)
        return first, torch.autograd.grad(first.square().sum(), x), torch.vmap(torch.func.grad(loss))(x)

    with eagerlayout.explain() as report:
        check(program, expect="launches", tolerance=CLOSE)
    assert any(entry.op == f"aten::linalg_{name}" for entry in report.entries)


@pytest.mark.parametrize("has_zero", [False, True])
def test_the_gradient_of_cumprod_takes_no_more_ops_for_a_longer_row(device, has_zero):
    def program_for(length):
        x = torch.rand(4, length, device=device) / 8 + 0.5
        if has_zero:
            x[0, 2] = 0
        x.requires_grad_()
        return lambda: torch.autograd.grad(((x * 2).cumprod(1) * 2).sum(), x)

    short, long = program_for(8), program_for(32)
    with eagerlayout.explain() as report:
        check(long, expect="launches", tolerance=CLOSE)
    assert any(entry.op == "aten::cumprod_backward" for entry in report.entries)
    assert count_calls(long, "aten::slice") == count_calls(short, "aten::slice")
