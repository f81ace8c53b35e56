"""Programs by which the fuzzer once told eagerlayout from eager, shrunk. Seeds change with the generator."""

import pytest

import eagerlayout
from tests.fuzz.compare import first_difference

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
    "batch norm's backward rejects a weight of two dimensions": """
        x = data(0, (2, 2, 5, 3), torch.float64).requires_grad_()
        x = F.conv2d(x, data(1, (4, 2, 1, 1), torch.float64))
        mean, weight = data(2, (4,), torch.float64), data(3, (4, 1), torch.float64)
        y = F.batch_norm(x, mean, mean.abs(), weight, mean.clone().requires_grad_())
        y.backward(data(4, (2, 4, 5, 3), torch.float64))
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
