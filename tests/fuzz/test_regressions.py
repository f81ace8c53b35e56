"""Programs by which the fuzzer once told eagerlayout from eager, shrunk. Seeds change with the generator."""

import pytest
import torch
import torch.nn.functional as F

import eagerlayout
from tests.fuzz.compare import first_difference
from tests.fuzz.machine import Machine
from tests.support import CLOSE, EXACT, assert_same, check, state_of

PROGRAMS = {
    "conv1d reads the stride of a size-1 channel": """
        x = data(0, (15, 2, 1), torch.float32).movedim(-1, 1)
        y = F.conv1d(x, data(1, (2, 1, 3), torch.float32), padding=1)
    """,
    "pixel_shuffle has no 3d channels-last form": """
        x = F.conv3d(data(0, (2, 2, 4, 3, 3), torch.float32), data(1, (3, 2, 1, 1, 1), torch.float32))
        y = F.pixel_shuffle(x, 2)
    """,
    "a pad that only crops keeps the strides of the slice": """
        x = F.conv2d(data(0, (1, 4, 6, 6), torch.float32), data(1, (4, 4, 3, 3), torch.float32))
        y = F.pad(x, (0, 0, 0, 0, 0, -2))
    """,
    "the slow 3d transposed kernel keeps a storage as large as its input": """
        x = data(0, (2, 6, 3, 3, 3), torch.float64)
        y = F.conv_transpose3d(x, data(1, (6, 1, 1, 1, 1), torch.float64))
        see(y.untyped_storage().nbytes())
    """,
    "a column of images suggests channels-last only until it is converted": """
        x = data(0, (4,), torch.float32).as_strided((2, 1, 1, 1), (2, 1, 2, 2))
        y = F.conv2d(x, data(1, (3, 1, 1, 1), torch.float32), stride=2)
    """,
    "the depthwise 3d kernel reads the strides of size-1 dimensions": """
        x = data(0, (2, 2, 1, 1, 1), torch.float64) * 2
        y = F.conv3d(x, data(1, (2, 1, 3, 3, 3), torch.float64), padding=1, groups=2)
    """,
    "max_pool1d without a gradient is contiguous": """
        y = F.max_pool1d(data(0, (8, 5, 6), torch.float32).mT, 3, 1, 1)
    """,
    "the data of an inference tensor can be written": """
        with torch.inference_mode(): y = data(0, (3,), torch.float32) * 2
        y.data.add_(1)
    """,
    "batch norm with a bias and no weight": """
        x = data(0, (2, 2, 5, 3), torch.float32).requires_grad_()
        x = F.conv2d(x, data(1, (4, 2, 1, 1), torch.float32))
        mean, bias = data(2, (4,), torch.float32), data(3, (4,), torch.float32).requires_grad_()
        y = F.batch_norm(x, mean, mean.abs(), None, bias)
        y.backward(data(4, (2, 4, 5, 3), torch.float32))
    """,
    "layer norm's backward rejects a wide bias with no weight": """
        x = data(0, (4, 8), torch.bfloat16).requires_grad_()
        y = x * 2
        y = F.layer_norm(y, (8,), None, data(1, (8,), torch.float32))
        y.backward(data(2, (4, 8), torch.bfloat16))
    """,
    "batch norm's backward rejects a weight of two dimensions": """
        x = data(0, (2, 2, 5, 3), torch.float64).requires_grad_()
        x = F.conv2d(x, data(1, (4, 2, 1, 1), torch.float64))
        mean, weight = data(2, (4,), torch.float64), data(3, (4, 1), torch.float64)
        y = F.batch_norm(x, mean, mean.abs(), weight, mean.clone().requires_grad_())
        y.backward(data(4, (2, 4, 5, 3), torch.float64))
    """,
    "nll_loss2d's backward rejects scores that are channels-last": """
        x = data(0, (3, 2, 4, 5), torch.float32).requires_grad_()
        y = F.nll_loss(x.movedim(-1, 1) * 2, indices(1, (3, 2, 4), 0, 5))
        y.backward()
    """,
    "nll_loss2d's gradient keeps the stride of a size-1 dimension": """
        x = data(0, (3, 2, 4, 1), torch.float32).movedim(-1, 1).requires_grad_()
        y = F.nll_loss(x, indices(1, (3, 2, 4), 0, 1))
        y = torch.autograd.grad(y, x)[0]
    """,
    "a stack of channels-last volumes is a view of their concatenation": """
        x = data(0, (2, 4, 4, 3, 5), torch.float32).movedim(-1, 1) * 2
        y = torch.stack([x, x], 2)
    """,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_program_cannot_tell(device, name):
    statements = [line.strip() for line in PROGRAMS[name].strip().splitlines()]
    assert first_difference(["enter(enable())", *statements, "see(y * 2 + 1)"], device) is None
    assert eagerlayout.stats().launches > 0


@pytest.mark.parametrize(
    "expression",
    ["F.rms_norm(x, (3,))", "1 - x", "x.float()", "x.clone()", "x.abs()", "x.mean()", "x * 2", "x.relu()"],
)
def test_an_inference_tensor_that_requires_grad_meets_autograd_as_in_eager(device, expression):
    program = [
        "enter(enable())",
        "with torch.inference_mode(): x = (data(0, (8, 3), torch.float16) * 2).requires_grad_()",
        f"y = {expression}",
        "see(data(1, (4,), torch.float32) * 2 + 1)",
    ]
    assert first_difference(program, device) is None
    assert eagerlayout.stats().launches > 0


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("shape", [(1, 8, 1, 1), (2, 2, 2, 1), (1, 2, 4, 1, 1), (2, 4)], ids=str)
@pytest.mark.parametrize("name", ["mean", "variance", "weight", "bias"])
def test_batch_norm_takes_or_rejects_a_vector_of_another_shape_as_in_eager(device, name, shape, training):
    program = [
        "enter(enable())",
        "x = data(0, (2, 2, 5, 3), torch.float64).requires_grad_()",
        "x = F.conv2d(x, data(1, (8, 2, 1, 1), torch.float64))",
        "mean, variance, weight, bias = (data(i, (8,), torch.float64, positive=True) for i in range(4))",
        f"{name} = {name}.view({shape})",
        f"y = F.batch_norm(x, mean, variance, weight.requires_grad_(), bias, {training})",
        "y.backward(data(4, (2, 8, 5, 3), torch.float64))",
    ]
    assert first_difference(program, device) is None
    assert eagerlayout.stats().hidden_convs > 0


def test_a_replayed_op_gets_no_odd_stride_in_a_size_1_dimension(monkeypatch):
    monkeypatch.setenv("EAGERLAYOUT_CPU_KERNELS", "0")
    image, kernel = torch.randn(2, 8, 64, 64), torch.randn(8, 8, 3, 3)

    def program():
        pixels = F.conv2d(image, kernel).movedim(1, -1).unsqueeze(2).unsqueeze(4)
        return F.gelu(pixels)

    check(program, expect={"hidden_convs": 1, "replays": bool}, tolerance=CLOSE)


def test_a_foreach_op_whose_factor_is_in_its_list_keeps_the_lists_order():
    def program():
        factor, large = torch.full((), 3.0), torch.ones(128, 128)
        torch._foreach_mul_([factor, large], factor)
        return factor, large

    want = program()
    with eagerlayout.enable():
        assert_same(program(), want, **EXACT)


BATCH_NORM_VECTORS = ("weight", "bias", "mean", "variance")


def batch_norm_operands(rank, dtype, vector_dtypes):
    """Statements that make a hidden `x`, its gradient and the four vectors."""
    shape, kernel = (2, 8, *[3] * (rank - 2)), (8, 8, *[1] * (rank - 2))
    return [
        "enter(enable())",
        f"x = F.conv{rank - 2}d(data(0, {shape}, torch.float32), data(1, {kernel}, torch.float32))",
        f"x = x.to(torch.{dtype}).requires_grad_()",
        f"grad = data(2, {shape}, torch.{dtype})",
        *(
            f"{name} = data({seed}, (8,), torch.{each}, positive=True)"
            for seed, (name, each) in enumerate(zip(BATCH_NORM_VECTORS, vector_dtypes, strict=True))
        ),
    ]


@pytest.mark.parametrize(("rank", "training"), [(4, True), (5, False)])
@pytest.mark.parametrize(
    ("dtype", "vector_dtypes"),
    [
        ("float32", "bfloat16 bfloat16 bfloat16 bfloat16"),
        ("float64", "float32 float32 float32 float32"),
        ("float16", "bfloat16 bfloat16 bfloat16 bfloat16"),
        ("bfloat16", "bfloat16 float32 float32 float32"),
        ("bfloat16", "bfloat16 bfloat16 float32 float32"),
    ],
)
def test_batch_norm_of_mixed_dtypes_gets_eagers_layout_and_errors(
    device, dtype, vector_dtypes, rank, training
):
    program = [
        *batch_norm_operands(rank, dtype, vector_dtypes.split()),
        f"y = F.batch_norm(x, mean, variance, weight, bias, {training})",
    ]
    assert first_difference([*program, "y.backward(grad)"], device) is None
    with Machine(device, optimised=True) as machine:
        for statement in program[:-1]:
            machine.execute(statement)
        assert eagerlayout.stats().hidden_convs > 0
        machine.execute(program[-1])
        assert state_of(machine.names["x"]) == "stored"


@pytest.mark.parametrize("fusion", [False, True])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", BATCH_NORM_VECTORS)
def test_batch_norm_reads_a_vector_with_gaps(device, name, training, fusion):
    program = [
        *batch_norm_operands(4, "float32", ["float32"] * 4),
        f"enter(enable(fusion={fusion}))",
        f"{name} = {name}.repeat_interleave(2)[::2]",
        f"y = F.batch_norm(x, mean, variance, weight.requires_grad_(), bias, {training})",
        "y.backward(grad)",
    ]
    assert first_difference(program, device) is None
    assert eagerlayout.stats().hidden_convs > 0


@pytest.mark.parametrize(
    "change",
    [
        "x, grad = x.view(2, 8, 3, 3, 1, 1), grad.view(2, 8, 3, 3, 1, 1)",
        "x, grad = x.bfloat16(), grad.bfloat16()",
        "weight = weight.repeat(2)[::2]",
        "mean = mean.repeat(2)[::2]",
        "mean = mean.half()",
        "eps = -1.0",
    ],
)
def test_cudnns_batch_norm_rejects_what_it_does_in_eager(device, change):
    program = [
        *batch_norm_operands(4, "float32", ["float32"] * 4),
        "eps, reserve = 1e-5, torch.empty(0, dtype=torch.uint8, device=device)",
        change,
        "y = torch.cudnn_batch_norm(x, weight, bias, mean, variance, False, 0.1, eps)[0]",
        "arguments = x.detach(), grad, weight, None, None, mean, variance, eps, reserve",
        "dx = torch.ops.aten.cudnn_batch_norm_backward(*arguments)[0]",
        "z = F.batch_norm(x, None, None, weight, bias, True)",
    ]
    assert first_difference(program, device) is None
    assert eagerlayout.stats().hidden_convs > 0


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("bias", [[], [(6,)]], ids=["no bias", "bias"])
@pytest.mark.parametrize("shape", [(5, 4), (3, 5, 4)], ids=str)
def test_gradients_of_a_linear_layer_are_views_where_eagers_are(device, shape, bias, create_graph):
    def gradients_are_views():
        leaves = [torch.randn(each, device=device, requires_grad=True) for each in (shape, (6, 4), *bias)]
        y = F.linear(*leaves)
        gradients = torch.autograd.grad(y, leaves, y.detach(), create_graph=create_graph)
        # With a bias, some versions of torch return a view of the product.
        node = (y._base if y._is_view() else y).grad_fn
        return node.name(), [each._is_view() for each in gradients]

    _, want = gradients_are_views()
    assert eagerlayout.enable(gradients_are_views)() == ("LinearBackward", want)


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("rows", [(4,), (1,), (2, 4), (1, 4, 1)], ids=str)
@pytest.mark.parametrize(("width", "depth"), [(3, 1), (1, 3), (1, 1), (3, 2)])
def test_second_derivatives_of_a_linear_layer_have_eagers_strides(device, width, depth, rows, has_bias):
    def program():
        shapes = [(*rows, depth), (width, depth), (width,)][: 2 + has_bias]
        leaves = [torch.randn(each, device=device, requires_grad=True) for each in shapes]
        y = F.linear(*leaves).sin()
        gradients = torch.autograd.grad(y, leaves, y.detach(), create_graph=True)
        sum(each.square().sum() for each in gradients).backward()
        return [leaf.grad.stride() for leaf in leaves], [leaf.grad for leaf in leaves]

    check(program, expect="launches", tolerance=CLOSE, repeats=1)


LAYERS = {
    "linear": (F.linear, (5, 4), (6, 4), (6,)),
    "batched linear": (F.linear, (3, 5, 4), (6, 4), (6,)),
    "convolution": (F.conv2d, (2, 4, 3, 3), (6, 4, 1, 1), (6,)),
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("floored", range(3), ids=["input", "weight", "bias"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_missing_derivative_below_a_layer_spares_the_same_leaves(device, name, floored, autocast):
    layer, *shapes = LAYERS[name]

    def program():
        leaves = [torch.ones(each, device=device, requires_grad=True) for each in shapes]
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            y = layer(*(leaf // 1 if index == floored else leaf for index, leaf in enumerate(leaves)))
        with pytest.raises(RuntimeError, match="not implemented"):
            (y * 2).sum().backward()
        return [None if leaf.grad is None else leaf.grad.tolist() for leaf in leaves]

    assert eagerlayout.enable(program)() == program()
    assert eagerlayout.stats().replays + eagerlayout.stats().launches > 0
