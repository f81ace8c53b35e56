"""`register_layout_constraint`: in which layout a custom op gets its inputs, and what the program sees."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import eagerlayout
from tests.support import CLOSE, check, state_of

SHAPE = (2, 4, 3, 5)
CONTIGUOUS, CHANNELS_LAST = (60, 15, 5, 1), (60, 1, 20, 4)

pytestmark = pytest.mark.usefixtures("forced")

# A registration lasts as long as the process, so each test has an op of its own.
_numbers = itertools.count()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def images(request):
    """Makes a plain image, and one that is hidden inside the block."""
    x = torch.randn(SHAPE, device=request.param)
    weight = torch.randn(4, 4, 1, 1, device=request.param, requires_grad=True)
    return lambda: (x, F.conv2d(x, weight).detach())


def custom_op(kernel, schema="(Tensor x) -> Tensor", mutates=()):
    """The op, and the strides that its first argument had on each call."""
    strides = []

    def recording(x, *rest):
        strides.append(x.stride())
        return kernel(x, *rest)

    name = f"test_constraints::op{next(_numbers)}"
    return torch.library.custom_op(name, recording, mutates_args=mutates, schema=schema), strides


def double_contiguously(x):
    return (x * 2).contiguous()


@pytest.mark.parametrize(
    ("constraint", "kernel", "for_plain", "for_hidden", "restores"),
    [
        (None, torch.sin, CONTIGUOUS, CONTIGUOUS, 1),
        ("eager", torch.sin, CONTIGUOUS, CONTIGUOUS, 1),
        ("follows", torch.sin, CONTIGUOUS, CHANNELS_LAST, 0),
        ("follows", double_contiguously, CONTIGUOUS, CHANNELS_LAST, 0),
        ("channels_last", torch.sin, CHANNELS_LAST, CHANNELS_LAST, 0),
        ("dense", double_contiguously, CONTIGUOUS, CHANNELS_LAST, 0),
        ("contiguous", double_contiguously, CONTIGUOUS, CONTIGUOUS, 1),
    ],
)
def test_the_layout_that_the_op_gets(images, constraint, kernel, for_plain, for_hidden, restores):
    op, strides = custom_op(kernel)
    if constraint:
        eagerlayout.register_layout_constraint(op, constraint)
    check(
        lambda: [op(x) for x in images()], expect={"hidden_convs": 1, "restores": restores}, tolerance=CLOSE
    )
    assert strides[-2:] == [for_plain, for_hidden]


def test_the_names_of_its_arguments_do_not_matter(images):
    # In ATen's batch norm, an argument of this name is never an image.
    op, strides = custom_op(torch.mul, "(Tensor x, Tensor weight) -> Tensor")
    eagerlayout.register_layout_constraint(op, "channels_last")
    check(lambda: op(*images()), expect={"hidden_convs": 1, "restores": 0}, tolerance=CLOSE)
    assert strides[-1] == CHANNELS_LAST


def test_contiguous_spares_the_ops_own_copy(images):
    op, strides = custom_op(double_contiguously)
    eagerlayout.register_layout_constraint(op, "contiguous")
    check(
        lambda: op(images()[1].permute(0, 2, 3, 1)),
        expect={"hidden_convs": 1, "restores": 0},
        tolerance=CLOSE,
    )
    assert strides[-1] == (60, 20, 4, 1)


@pytest.mark.parametrize("spelling", ["custom_op", "packet", "overload"])
def test_a_registration_counts_at_once(images, spelling):
    op, strides = custom_op(torch.sin)
    named = {"custom_op": op, "packet": op._opoverload.overloadpacket, "overload": op._opoverload}[spelling]
    with eagerlayout.enable():
        op(images()[1])
        eagerlayout.register_layout_constraint(named, "follows")
        assert state_of(op(images()[1])) == "hidden"
        eagerlayout.register_layout_constraint(named, "eager")
        op(images()[1])
    assert strides == [CONTIGUOUS, CHANNELS_LAST, CONTIGUOUS]


def test_a_written_argument_keeps_eagers_strides(images):
    def add_into(x, other):
        x.add_(other)

    op, strides = custom_op(add_into, "(Tensor(a!) x, Tensor other) -> ()", ["x"])
    eagerlayout.register_layout_constraint(op, "channels_last")

    def program():
        target, other = images()[1], images()[1]
        before = target * 2
        op(target, other)
        return before, target

    check(program, expect="hidden_convs", tolerance=CLOSE)
    assert set(strides) == {CONTIGUOUS}


@pytest.mark.parametrize(
    "view", [lambda x: x[:0], lambda x: x[0], lambda x: x.mT], ids=["empty", "three dimensions", "permuted"]
)
def test_only_contiguous_images_are_converted(images, view):
    op, strides = custom_op(torch.sin)
    eagerlayout.register_layout_constraint(op, "channels_last")
    check(lambda: op(view(images()[1])), expect="hidden_convs", tolerance=CLOSE)
    assert len(set(strides)) == 1


def test_switching_layouts_off_covers_custom_ops(images):
    op, strides = custom_op(torch.sin)
    eagerlayout.register_layout_constraint(op, "channels_last")
    check(lambda: op(images()[1]), expect={"hidden_convs": 0}, tolerance=CLOSE, layout=False)
    assert set(strides) == {CONTIGUOUS}


@pytest.mark.parametrize(("constraint", "restores"), [("follows", 0), ("eager", 1)])
def test_roi_align(images, constraint, restores):
    torchvision = pytest.importorskip("torchvision")
    x = images()[0]
    weight = torch.randn(4, 4, 1, 1, device=x.device, requires_grad=True)
    boxes = torch.tensor([[0, 0, 0, 3, 2], [1, 1, 0.5, 4, 2]], device=x.device)

    def program():
        pooled = torchvision.ops.roi_align(F.conv2d(x, weight), boxes, 2)
        return pooled, torch.autograd.grad(pooled.square().sum(), weight)

    eagerlayout.register_layout_constraint(torch.ops.torchvision.roi_align, constraint)
    try:
        check(program, expect={"hidden_convs": 2, "restores": restores}, tolerance=CLOSE)
    finally:
        eagerlayout.register_layout_constraint(torch.ops.torchvision.roi_align, "eager")


@pytest.mark.parametrize(
    ("constraint", "error"), [("nhwc", ValueError), ("FOLLOWS", ValueError), (torch.channels_last, TypeError)]
)
def test_a_bad_constraint(constraint, error):
    with pytest.raises(error, match=r"eagerlayout: .*'follows'.* but got"):
        eagerlayout.register_layout_constraint(custom_op(torch.sin)[0], constraint)


@pytest.mark.parametrize("op", ["torchvision::roi_align", torch.sin, None])
def test_something_that_is_no_op(op):
    with pytest.raises(TypeError, match="eagerlayout: expected an op"):
        eagerlayout.register_layout_constraint(op, "follows")


def test_a_built_in_op():
    with pytest.raises(ValueError, match="built in"):
        eagerlayout.register_layout_constraint(torch.ops.aten.cumsum, "follows")


def test_an_op_that_returns_a_view():
    library = torch.library.Library("test_constraints", "FRAGMENT")
    library.define("first_row(Tensor(a) x) -> Tensor(a)")
    with pytest.raises(ValueError, match="returns a view"):
        eagerlayout.register_layout_constraint(torch.ops.test_constraints.first_row, "dense")
