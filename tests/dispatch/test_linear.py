"""`linear` with grad makes one autograd node, which does all that torch's nodes would."""

import contextlib
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad, graph
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import eagerlayout
from tests.autograd_graphs import nodes_of, whole_numbers
from tests.support import CLOSE, EXACT, check, raised

NODE = "LinearBackward"
with_and_without_bias = pytest.mark.parametrize("has_bias", [False, True])
with_and_without_autocast = pytest.mark.parametrize("casts", [False, True])


def arguments_of(device, has_bias=True, rows=(2, 3)):
    shapes = [(*rows, 8), (5, 8), (5,)][: 2 + has_bias]
    return [whole_numbers(shape, device).requires_grad_() for shape in shapes]


def linear(x, *parameters, casts=False):
    """Asserts that the node is ours wherever a block is open."""
    with torch.autocast(x.device.type, torch.bfloat16, enabled=casts):
        y = F.linear(x * 2, *parameters)
    if y.requires_grad:
        assert (NODE in nodes_of(y)) == bool(torch._C._len_torch_dispatch_stack())
    return y


@with_and_without_autocast
@with_and_without_bias
@pytest.mark.parametrize("rows", [(3,), (1,), (1, 1), (2, 3), (2, 1, 3)], ids=str)
def test_results_and_gradients_are_eagers(device, rows, has_bias, casts):
    arguments = arguments_of(device, has_bias, rows)
    gradient = whole_numbers((*rows, 5), device)

    def program():
        results = []
        for wanted in list(itertools.product([False, True], repeat=len(arguments)))[1:]:
            leaves = [each.detach().requires_grad_(w) for each, w in zip(arguments, wanted, strict=True)]
            y = linear(*leaves, casts=casts)
            y.backward(gradient.to(y.dtype))
            results.append((y, y._is_view(), y._version, [leaf.grad for leaf in leaves]))
        return results

    check(program, expect="launches", tolerance=EXACT)


@with_and_without_autocast
@with_and_without_bias
def test_plain_tensors_on_the_cpu_round_as_in_eager(has_bias, casts):
    arguments = [torch.randn_like(each, requires_grad=True) for each in arguments_of("cpu", has_bias)]

    def program():
        y = linear(*arguments, casts=casts)
        return y, torch.autograd.grad(y.square().sum(), arguments)

    check(program, expect={"launches": 0}, tolerance=EXACT)


def layouts_of(shape, device):
    yield whole_numbers(shape, device)
    yield whole_numbers(shape[::-1], device).permute(*reversed(range(len(shape))))
    yield whole_numbers((*shape, 2), device)[..., 1]
    yield whole_numbers((), device).expand(shape)


@with_and_without_bias
@pytest.mark.parametrize(("rows", "depth", "width"), [(3, 4, 5), (1, 4, 5), (3, 1, 5), (3, 4, 1), (1, 1, 1)])
def test_gradients_have_eagers_strides_for_any_layout(device, rows, depth, width, has_bias):
    bias = [whole_numbers(width, device).requires_grad_()][:has_bias]
    cases = [
        (x.requires_grad_(), weight.requires_grad_(), gradient)
        for batch in [(rows,), (2, rows)]
        for x in itertools.islice(layouts_of((*batch, depth), device), 4 if len(batch) == 1 else 1)
        for weight in layouts_of((width, depth), device)
        for gradient in layouts_of((*batch, width), device)
    ]

    def program():
        return [torch.autograd.grad(F.linear(x, w, *bias), [x, w, *bias], g) for x, w, g in cases]

    check(program, expect={"restores": 0}, tolerance=EXACT, repeats=1)
    with eagerlayout.enable():
        assert {NODE in nodes_of(F.linear(x, w, *bias)) for x, w, _ in cases} == {1 not in (depth, width)}


@with_and_without_autocast
@with_and_without_bias
@pytest.mark.parametrize("rows", [(3,), (2, 3)], ids=str)
def test_higher_derivatives(device, rows, has_bias, casts):
    arguments = [(each.detach() % 2).requires_grad_() for each in arguments_of(device, has_bias, rows)]

    def program():
        loss, results = linear(*arguments, casts=casts).float().square().sum(), []
        for _ in range(3):
            results.append(torch.autograd.grad(loss, arguments, create_graph=True))
            loss = sum(each.square().mean() for each in results[-1])
        return results

    check(program, expect="launches", tolerance={"rtol": 2**-5, "atol": 0} if casts else CLOSE)


@with_and_without_autocast
@with_and_without_bias
@pytest.mark.parametrize("frozen", [None, 0, 1])
def test_hooks_pack_and_unpack_eagers_tensors_in_eagers_order(device, frozen, has_bias, casts):
    arguments = [each.requires_grad_(i != frozen) for i, each in enumerate(arguments_of(device, has_bias))]

    def program():
        seen = []

        def note(tensor):
            seen.append((tensor.detach(), tensor.requires_grad, tensor.is_leaf))
            return tensor.detach().contiguous()

        with graph.saved_tensors_hooks(note, note):
            y = linear(*arguments, casts=casts)
        return torch.autograd.grad(y.sum(), [each for each in arguments if each.requires_grad]), seen

    check(program, expect="launches", tolerance=EXACT)


@with_and_without_autocast
@with_and_without_bias
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", ["forward", "backward", "both"])
def test_a_checkpoint_may_be_recomputed_on_either_path(device, inside, reentrant, has_bias, casts):
    x, *parameters = leaves = arguments_of(device, has_bias)
    names = []

    def layer(x):
        y = F.linear(x * 2, *parameters)
        names.extend(nodes_of(y))
        return y * y

    def gradients(inside):
        def block(part):
            return eagerlayout.enable() if inside in (part, "both") else contextlib.nullcontext()

        with block("forward"), torch.autocast(device, torch.bfloat16, enabled=casts):
            y = checkpoint.checkpoint(layer, x, use_reentrant=reentrant)
        with block("backward"):
            y.backward(torch.eye(3, 5, device=device, dtype=y.dtype).expand_as(y))
        results = [leaf.grad for leaf in leaves]
        for leaf in leaves:
            leaf.grad = None
        return results

    torch.testing.assert_close(gradients(inside), gradients(None), **EXACT)
    assert (NODE in names) == (not reentrant or inside != "forward")


@with_and_without_autocast
@with_and_without_bias
@pytest.mark.parametrize("written", [0, 1])
def test_a_write_to_a_saved_operand_is_reported(device, written, has_bias, casts):
    def program():
        operands = [each * 2 for each in arguments_of(device, has_bias)]
        with torch.autocast(device, torch.bfloat16, enabled=casts):
            y = F.linear(*operands)
        operands[written].add_(1)
        error = raised(y.sum().backward)
        # The rest names a node.
        return error and (error[0], error[1].partition("]]")[0], error[1].partition("is at version")[2])

    check(program, expect="launches")
    assert (program() is None) == casts


@with_and_without_bias
def test_a_second_pass_needs_the_graph_retained(device, has_bias):
    arguments = arguments_of(device, has_bias)

    def program():
        loss = linear(*arguments).sum()
        passes = [torch.autograd.grad(loss, arguments, retain_graph=retains) for retains in (True, False)]
        return passes, raised(loss.backward)

    check(program, expect="launches", tolerance=EXACT)


@with_and_without_autocast
@pytest.mark.parametrize("position", range(3))
def test_only_the_gradients_asked_for_are_computed(device, position, casts):
    arguments = arguments_of(device)

    def program():
        loss = linear(*arguments, casts=casts).sum()
        with FlopCounterMode(display=False) as counter:
            return torch.autograd.grad(loss, arguments[position]), counter.get_total_flops()

    check(program, expect="launches", tolerance=EXACT)


@with_and_without_bias
def test_undefined_batched_and_dual_gradients(device, has_bias):
    arguments, gradients = arguments_of(device, has_bias), whole_numbers((2, 2, 3, 5), device)

    class Drop(torch.autograd.Function):
        forward = staticmethod(lambda _, y: y.sum())
        backward = staticmethod(lambda _, gradient: None)

    def program():
        y = linear(*arguments)
        options = {"retain_graph": True, "allow_unused": True}
        dropped = torch.autograd.grad(Drop.apply(y), arguments, **options)
        batched = torch.autograd.grad(y, arguments, gradients, is_grads_batched=True, **options)
        with forward_ad.dual_level():
            duals = torch.autograd.grad(y, arguments, forward_ad.make_dual(*gradients.clone()))
            return dropped, batched, [forward_ad.unpack_dual(each).tangent for each in duals]

    check(program, expect="launches", tolerance=EXACT)


@with_and_without_autocast
@with_and_without_bias
def test_the_result_takes_hooks_and_writes_as_eagers_does(device, has_bias, casts):
    arguments = arguments_of(device, has_bias)

    def program():
        y = linear(*arguments, casts=casts)
        y.register_hook(lambda gradient: gradient * 2)
        y.retain_grad()
        y.relu_().sum().backward(inputs=[y], retain_graph=True)
        return y.grad.clone(), torch.autograd.grad(y.sum(), arguments)

    check(program, expect="launches", tolerance=EXACT)


@with_and_without_autocast
@with_and_without_bias
def test_compiled_autograd_runs_the_node(forced, has_bias, casts):
    def program():
        results = []
        for rows in [(2, 3), (4, 3), (5, 3), (3,)]:
            arguments = arguments_of("cpu", has_bias, rows)
            loss = linear(*arguments, casts=casts).sum()
            with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
                loss.backward()
            results.append([each.grad for each in arguments])
        return results

    torch._dynamo.reset()
    check(program, expect="replays", tolerance=EXACT, repeats=1)


def test_verify_checks_its_matmuls(device):
    arguments = arguments_of(device)
    with eagerlayout.verify():
        got = torch.autograd.grad(linear(*arguments, casts=True).sum(), arguments)
    torch.testing.assert_close(got, torch.autograd.grad(linear(*arguments, casts=True).sum(), arguments))


@pytest.mark.parametrize(
    ("options", "context"),
    [
        ({"exact": True}, contextlib.nullcontext),
        ({"skip": ["aten::t"]}, contextlib.nullcontext),
        ({}, lambda: torch.autograd.set_detect_anomaly(True)),
        ({}, lambda: FlopCounterMode(display=False)),
    ],
    ids=["exact", "skip", "anomaly", "mode"],
)
def test_torchs_own_nodes_stay_where_the_program_could_tell(device, options, context):
    arguments = arguments_of(device)
    with torch.autocast(device, torch.bfloat16, cache_enabled=False):
        want = nodes_of(F.linear(*arguments))
        with eagerlayout.enable(**options), context():
            assert nodes_of(F.linear(*arguments)) == want


@pytest.mark.filterwarnings("ignore:.*Overriding a previously registered kernel")
@pytest.mark.parametrize("key", ["Autograd", "AutogradCPU"])
def test_the_programs_own_derivative_of_a_matmul_is_used(forced, aten_library, key):
    arguments = arguments_of("cpu", has_bias=False)
    with eagerlayout.enable():
        linear(*arguments)
    aten_library.impl("mm", lambda left, right: (left[:, :, None] * right).sum(1) * 3, key)

    def program():
        return torch.autograd.grad(F.linear(arguments[0] * 2, arguments[1]).sum(), arguments)

    check(program, expect="replays", tolerance=EXACT)


def test_transforms_differentiate_it(device):
    x, weight, bias = arguments_of(device)

    def program():
        gradient = torch.func.grad(lambda x: F.linear(x * 2, weight, bias).sum())(x)
        shifted = torch.vmap(lambda shift: F.linear(x * 2, weight, bias) + shift)(bias)
        return gradient, torch.autograd.grad(shifted.sum(), [x, weight, bias])

    check(program, expect="launches", tolerance=EXACT)


def test_an_inference_tensor_cannot_be_saved(device):
    x, weight, _ = arguments_of(device)

    def program():
        with torch.inference_mode():
            made = x * 2
        return raised(lambda: F.linear(made, weight)), made

    check(program, expect="launches")
