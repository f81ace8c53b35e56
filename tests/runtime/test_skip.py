"""`skip=` leaves an op to stock eager, forward and backward, under the name that users know."""

import inspect
import re
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import eagerlayout
from eagerlayout.config.settings import Settings
from tests.conformance import databases
from tests.idle_mode import OpLog
from tests.processes import REPOSITORY, run_python
from tests.support import CLOSE, EXACT, check, state_of

pytestmark = pytest.mark.usefixtures("forced")

UNTOUCHED = {"hidden_convs": 0, "launches": 0, "replays": 0, "folds": 0}


def leaf(*shape):
    with eagerlayout.disable():
        return torch.randn(*shape, requires_grad=True)


def image():
    return leaf(2, 16, 6, 6)


CALLS = {
    "conv1d": lambda: (F.conv1d, leaf(2, 16, 9), leaf(16, 16, 3)),
    "conv2d": lambda: (F.conv2d, image(), leaf(16, 16, 3, 3), leaf(16)),
    "conv3d": lambda: (F.conv3d, leaf(2, 16, 4, 4, 4), leaf(16, 16, 3, 3, 3)),
    "conv_transpose2d": lambda: (F.conv_transpose2d, image(), leaf(16, 16, 3, 3)),
    "convolution": lambda: (F.conv2d, image(), leaf(16, 16, 3, 3)),
    "batch_norm": lambda: (lambda x, w: F.batch_norm(x, None, None, w, w, training=True), image(), leaf(16)),
    "group_norm": lambda: (lambda x: F.group_norm(x, 4), image()),
    "instance_norm": lambda: (F.instance_norm, image()),
    "layer_norm": lambda: (lambda x: F.layer_norm(x, (6,)), image()),
    "rms_norm": lambda: (lambda x: F.rms_norm(x, (6,)), image()),
    "softmax": lambda: (lambda x: x.softmax(-1), image()),
    "log_softmax": lambda: (lambda x: F.log_softmax(x, -1), image()),
    "cross_entropy": lambda: (lambda x: F.cross_entropy(x, torch.tensor([0, 3, 1, 2])), leaf(4, 8)),
    "dropout": lambda: (F.dropout, image()),
    "max_pool2d": lambda: (lambda x: F.max_pool2d(x, 2), image()),
    "interpolate": lambda: (lambda x: F.interpolate(x, scale_factor=2), image()),
    "linear": lambda: (F.linear, leaf(2, 5, 9), leaf(7, 9), leaf(7)),
    "matmul": lambda: (lambda a, b: a @ b, leaf(2, 5, 9), leaf(9, 7)),
    "relu6": lambda: (F.relu6, image()),
    "sin": lambda: (torch.sin, image()),
    "square": lambda: (torch.square, image()),
    "to": lambda: (lambda x: x.to(torch.float64), image()),
}


@pytest.mark.parametrize("name", CALLS)
def test_op_is_left_alone_in_both_passes(gpu_lowerings, name):
    states = []

    def program():
        function, *inputs = CALLS[name]()
        result = function(*inputs)
        states.append(state_of(result))
        gradients = torch.autograd.grad(result, inputs, leaf(result.shape).to(result.dtype))
        states.extend(map(state_of, gradients))
        return result, gradients

    with eagerlayout.enable():
        program()
    assert states[0] != "plain"
    states.clear()
    check(program, expect=UNTOUCHED, tolerance=EXACT, skip=name)
    assert set(states) == {"plain"}


def test_other_callers_of_the_same_kernels_stay_optimised():
    def program():
        x, weight = image(), leaf(16, 16, 3, 3)
        y = F.conv_transpose2d(F.conv2d(F.conv_transpose2d(x, weight), weight), weight)
        return torch.autograd.grad(y.sum(), [x, weight])

    check(program, expect={"hidden_convs": 4}, tolerance={"rtol": 1e-3, "atol": 1e-2}, skip="conv2d")
    check(program, expect={"hidden_convs": 6}, tolerance={"rtol": 1e-3, "atol": 1e-2})


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_shortcuts_without_grad_respect_it(context):
    net = torch.nn.Sequential(torch.nn.Conv2d(16, 16, 3), torch.nn.BatchNorm2d(16)).eval()
    linear, x = torch.nn.Linear(6, 8), image().detach()
    check(context()(lambda: net(x)), expect={"folds": 1}, tolerance=CLOSE)
    check(
        context()(lambda: net(x)), expect={"folds": 0, "hidden_convs": 1}, tolerance=CLOSE, skip="batch_norm"
    )
    for skip in ((), "linear"):
        with eagerlayout.enable(skip=skip), context():
            assert (state_of(linear(x)) == "plain") == bool(skip)


def test_module_that_works_in_place_is_covered():
    for skip in ((), "relu"):
        with eagerlayout.enable(skip=skip):
            assert (state_of(torch.nn.ReLU(inplace=True)(torch.randn(8) * 2)) == "plain") == bool(skip)


def test_checkpoint_recomputes_the_other_ops_as_its_forward_pass_ran_them():
    def block(x):
        states.append(state_of(y := x * 2))
        return y.softmax(-1)

    states = []
    with eagerlayout.enable(skip="softmax"):
        checkpoint(block, image(), use_reentrant=False).sum().backward()
    assert states == ["pending", "pending"]


def test_subclass_is_covered():
    def program():
        return F.conv2d(TwoTensor(x, x), weight).a

    x, weight = image().detach(), leaf(16, 16, 3, 3).detach()
    check(program, expect="hidden_convs", tolerance=CLOSE)
    check(program, expect=UNTOUCHED, tolerance=EXACT, skip="conv2d")


def test_custom_op_may_be_registered_after_the_variable_is_read():
    script = """
        import torch, eagerlayout
        from tests.support import state_of

        with eagerlayout.enable():
            library = torch.library.Library("later", "DEF")
            for name in ("skipped", "other"):
                library.define(f"{name}(Tensor x) -> Tensor")
                library.impl(name, lambda x: x * 2, "CompositeImplicitAutograd")
                print(state_of(getattr(torch.ops.later, name)(torch.ones(8))))
    """
    result = run_python(script, EAGERLAYOUT_FORCE=1, EAGERLAYOUT_SKIP="later::skipped")
    assert result.stdout.split() == ["plain", "pending"]


# No CPU sample calls these from the function that it is named after.
NOT_CALLED_BY_THE_SAMPLES = set(
    """_addmm_activation _fused_rms_norm _fused_rms_norm_backward cudnn_batch_norm cudnn_batch_norm_backward
    native_dropout unsafe_split_with_sizes _reshape_alias zero_ scatter_add_ upsample_nearest1d
    upsample_nearest1d_backward _upsample_nearest_exact1d _upsample_nearest_exact1d_backward""".split()
)


def both_passes(op, sample):
    def tensors(tree):
        return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]

    results = tensors(op(sample.input, *sample.args, **sample.kwargs))
    outputs = [each for each in results if each.requires_grad]
    inputs = [each for each in tensors((sample.input, sample.args)) if each.requires_grad]
    with eagerlayout.disable():
        ones = [torch.ones_like(each) for each in outputs]
    return results + tensors(outputs and torch.autograd.grad(outputs, inputs, ones, allow_unused=True))


def supported_ops():
    page = (REPOSITORY / "docs/supported-ops.md").read_text().partition("## Convolutions")[2]
    return set(re.findall(r"`(\w+)`", page))


def test_every_supported_op_can_be_named():
    assert {"convolution", "gelu", "_softmax"} < supported_ops()
    for name in supported_ops():
        assert Settings().updated(skip=name).skips(f"aten::{name}", ""), name


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_every_supported_op_is_reached_by_the_name_of_a_public_function():
    unreached = supported_ops()
    for op in databases.ops():
        dtypes = [dtype for dtype in (torch.float32, torch.int64) if op.supports_dtype(dtype, "cpu")]
        if not dtypes or "sparse" in op.name or not is_accepted(op.name):
            continue
        samples = op.sample_inputs("cpu", dtypes[0], op.supports_autograd and dtypes[0].is_floating_point)
        for sample in databases.spread(samples, 8):
            with OpLog() as log:
                both_passes(op, sample)
            if log.names & unreached:
                eagerlayout.reset_stats()
                with eagerlayout.enable(skip=op.name):
                    states = set(map(state_of, both_passes(op, sample)))
                if states <= {"plain"} and not eagerlayout.stats().replays:
                    unreached -= log.names
    # The `_foreach_*` ops are in a database of their own, and each has its function's name.
    assert {name for name in unreached if not name.startswith("_foreach_")} <= NOT_CALLED_BY_THE_SAMPLES


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("interpolate", lambda x: F.interpolate(x, scale_factor=2)),
        ("interpolate", lambda x: F.interpolate(x, scale_factor=2, mode="nearest-exact")),
        ("_foreach_mul", lambda x: torch._foreach_mul([x, x], 2)[0]),
    ],
)
def test_ops_that_the_samples_miss_are_skipped_by_name(forced, name, call):
    x = torch.randn(2, 4, 8, requires_grad=name == "interpolate")
    with eagerlayout.enable():
        assert state_of(call(x)) == "pending"
    with eagerlayout.enable(skip=name):
        results = both_passes(call, SimpleNamespace(input=x, args=(), kwargs={}))
        assert set(map(state_of, results)) == {"plain"}


def test_every_functional_can_be_named():
    helpers = re.compile(r"_.*|.*torch_function.*|boolean_dispatch|assert_int_or_pair")
    names = [
        name for name, each in vars(F).items() if inspect.isroutine(each) and not helpers.fullmatch(name)
    ]
    assert [name for name in names if not is_accepted(f"F.{name}")] == []


def is_accepted(name):
    try:
        return bool(Settings().updated(skip=name).skip)
    except ValueError:
        return False
