"""The `_foreach_*` ops, and the optimizers that are made of them."""

import pytest
import torch

import eagerlayout
from tests.support import EXACT, assert_same, check, on_every_backend, raised

SHAPES = [(8, 16), (24,), (3, 8, 2, 2), (40, 8), (7,), (5, 3), (9,), (), (1, 1)]
SCALARS = [1.5, 3, -0.7, 2.25, 7, 0.1, 0.3, 11, 5.5]
unseen = torch._C._DisableTorchDispatch


def tensors(device, dtype=torch.float32, shapes=SHAPES):
    with unseen():
        return [torch.randn(shape, device=device).to(dtype) for shape in shapes]


def none_left_to_eager(program):
    with eagerlayout.explain() as report, eagerlayout.enable():
        program()
    assert [entry for entry in report.entries if entry.kind == "fallback" and "foreach" in entry.op] == []


# Each takes the op and a function that makes a list.
EXACT_CALLS = {
    **{
        f"{name}.Scalar": lambda op, make: (op, make(), 1.7)
        for name in ("add", "sub", "mul", "div", "clamp_min", "clamp_max")
    },
    **{
        f"{name}.ScalarList": lambda op, make: (op, make(), SCALARS)
        for name in ("add", "sub", "mul", "div", "maximum")
    },
    **{
        f"{name}.List": lambda op, make: (op, make(), make())
        for name in ("add", "sub", "mul", "div", "maximum", "minimum")
    },
    **{f"{name}.Tensor": lambda op, make: (op, make(), make()[7]) for name in ("mul", "div")},
    **{f"{name}.": lambda op, make: (op, make()) for name in ("neg", "abs", "sign", "reciprocal")},
}
CLOSE_CALLS = {
    **{
        f"{name}.Scalar": lambda op, make: (op, make(), make(), make(), 0.3)
        for name in ("addcmul", "addcdiv")
    },
    **{
        f"{name}.ScalarList": lambda op, make: (op, make(), make(), make(), SCALARS)
        for name in ("addcmul", "addcdiv")
    },
    "lerp.Scalar": lambda op, make: (op, make(), make(), 0.1),
    "lerp.List": lambda op, make: (op, make(), make(), make()),
    **{f"{name}.": lambda op, make: (op, make()) for name in ("exp", "log", "rsqrt")},
}


@on_every_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", [*EXACT_CALLS, *CLOSE_CALLS])
def test_op(device, name, dtype):
    if device == "cpu" and dtype == torch.bfloat16 and name.startswith("mul.Scalar"):
        pytest.skip("the CPU's kernel rounds the scalar")

    def program():
        results = []
        for suffix in ("", "_"):
            op = getattr(torch, f"_foreach_{name.partition('.')[0]}{suffix}")
            op, *arguments = (EXACT_CALLS | CLOSE_CALLS)[name](op, lambda: tensors(device, dtype))
            results += [op(*arguments), arguments[0], [each._version for each in arguments[0]]]
        return results

    loose = {"rtol": 4e-2, "atol": 4e-2} if dtype == torch.bfloat16 else {"rtol": 1e-5, "atol": 1e-5}
    check(program, expect="launches", tolerance=EXACT if name in EXACT_CALLS else loose, repeats=1)
    none_left_to_eager(program)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_roundings_that_only_the_gpus_kernels_have(forced, dtype):
    def program():
        a, b = (tensors("cuda", dtype, [(4096,)] * len(SCALARS)) for _ in range(2))
        zeros = [torch.tensor([0.0, -0.0, torch.nan, 1], dtype=dtype, device="cuda")]
        bounded = [
            op(zeros, other)
            for op in (torch._foreach_maximum, torch._foreach_minimum)
            for other in (0.0, [-zeros[0]])
        ]
        return (
            torch._foreach_div(a, SCALARS),
            torch._foreach_add(a, b, alpha=0.3),
            torch._foreach_sub(a, b, alpha=0.3),
            torch._foreach_sqrt(a),
            [(each, each.signbit() & ~each.isnan()) for (each,) in bounded],
        )

    check(program, expect="launches", tolerance=EXACT)
    none_left_to_eager(program)


@on_every_backend
@pytest.mark.parametrize("order", [1, 2, torch.inf])
def test_norm(device, order):
    def program():
        shapes = [*SHAPES, (300, 64), (70000,), (16384,), (129, 256)]
        return torch._foreach_norm([each.float() for each in tensors(device, torch.bfloat16, shapes)], order)

    check(program, expect="launches", tolerance={"rtol": 1e-4, "atol": 0})
    none_left_to_eager(program)


@pytest.mark.parametrize(
    "call",
    [
        lambda a, b: torch._foreach_add_(a, b[1:]),
        lambda a, b: torch._foreach_add_(a, b[::-1]),
        lambda a, b: torch._foreach_mul_(a, SCALARS[1:]),
        lambda a, b: torch._foreach_mul_(a, b[1]),
        lambda a, b: torch._foreach_mul_(a, [*SCALARS[1:], 1e300]),
        lambda a, b: torch._foreach_mul_([], 2),
    ],
)
def test_error(device, call):
    def program():
        a, b = tensors(device), tensors(device)
        torch._foreach_mul_(a, 2)
        return raised(lambda: call(a, b)), a

    check(program, expect="launches", tolerance=EXACT)


@pytest.mark.parametrize("device", ["cpp", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_small_tensors_take_eagers_kernel_and_do_not_end_the_chain(device, monkeypatch):
    monkeypatch.delenv("EAGERLAYOUT_FORCE")

    def program():
        a, b = (tensors(device, shapes=[(8,), (128, 128), (5, 5), (256, 64)]) for _ in range(2))
        torch._foreach_mul_(a, 2)
        c = torch._foreach_mul(a, b)
        torch._foreach_sub_(a, c)
        return a, c, [each._version for each in a]

    eagerlayout.enable(program)()
    eagerlayout.wait_for_kernels()
    check(program, expect={"launches": 2, "replays": 0}, tolerance=EXACT)


def test_lists_that_eager_takes_one_by_one(device):
    def program():
        mixed = [*tensors(device)[:3], tensors(device, torch.float64)[0], tensors(device)[0].T[::2]]
        torch._foreach_div_(mixed, SCALARS[:5])
        return [each * 2 for each in mixed]

    check(program, expect="launches", tolerance=EXACT)


OPTIMIZERS = {
    "adamw": lambda p, **o: torch.optim.AdamW(p, 1e-2, **o),
    "adam": lambda p, **o: torch.optim.Adam(p, 1e-2, weight_decay=0.1, amsgrad=True, maximize=True, **o),
    "sgd": lambda p, **o: torch.optim.SGD(p, 1e-2, 0.9, weight_decay=0.1, nesterov=True, **o),
    "rmsprop": lambda p, **o: torch.optim.RMSprop(p, 1e-3, momentum=0.9, centered=True, **o),
}
ALIKE = [(8, 16), (24,), (40, 8), (64,), (16, 2, 2, 2)]


class Trainer:
    def __init__(self, device, name, foreach):
        self.device = device
        self.parameters = [each.requires_grad_() for each in tensors(device, shapes=ALIKE)]
        self.average = tensors(device, shapes=ALIKE)
        self.optimizer = OPTIMIZERS[name](self.parameters, foreach=foreach)

    @torch.no_grad()
    def step(self, clips=False, averages=False):
        for parameter, gradient in zip(self.parameters, tensors(self.device, shapes=ALIKE), strict=True):
            parameter.grad = gradient
        if clips:
            torch.nn.utils.clip_grad_norm_(self.parameters, 1.0, foreach=True)
        self.optimizer.step()
        for average, parameter in zip(self.average * averages, self.parameters, strict=False):
            average.sub_(0.01 * (average - parameter))

    def state(self):
        return self.parameters, self.average, self.optimizer.state_dict()["state"]


@pytest.mark.parametrize("foreach", [True, False])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_is_one_launch_and_its_moving_average_another(device, name, foreach):
    def run(scope):
        torch.manual_seed(0)
        trainer = Trainer(device, name, foreach)
        trainer.step()
        with eagerlayout.explain() as report, scope:
            trainer.step(averages=True)
        return trainer.state(), report

    want, _ = run(unseen())
    got, report = run(eagerlayout.enable())
    assert_same(got, want)
    assert "snapshot" not in [entry.kind for entry in report.entries]
    # Under `force`, the CPU's step counters have kernels too, and reading one ends the chain.
    if (device == "cuda" and foreach) or name == "sgd":
        assert eagerlayout.stats().launches == 2


@pytest.mark.parametrize("device", ["cpp", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_thousand_steps(device, name):
    def program():
        trainer = Trainer(device, name, True)
        for _ in range(1000):
            trainer.step(clips=True, averages=True)
        return trainer.state()

    check(
        program,
        expect={"launches": lambda count: count >= 1000},
        tolerance={"rtol": 1e-4, "atol": 2e-5},
        repeats=1,
    )


@pytest.mark.parametrize("bad", [None, torch.inf, torch.nan])
def test_unscale(device, bad):
    def program():
        gradients = [each * 2 for each in tensors(device)]
        if bad is not None:
            gradients[3][5, 2] = bad
        with unseen():
            found, inverse = torch.zeros((), device=device), torch.full((), 0.3, device=device)
        torch._amp_foreach_non_finite_check_and_unscale_(gradients, found, inverse)
        return gradients, found, gradients[0]._version

    check(program, expect="launches", tolerance=EXACT)
    none_left_to_eager(program)


def scalar_among_the_written(large, small):
    torch._foreach_mul_([small, large], small)


def memory_under_two_storages(large, _small):
    other, terms = large * 1, large * 2
    other.tolist()
    torch._foreach_addcmul_([large, other], [terms * 2, terms], [terms, torch.from_numpy(large.numpy())])
    return other


def error_at_the_first_element(large, _small):
    with torch.inference_mode():
        frozen = large.clone()
    return raised(lambda: torch._foreach_add_([frozen, large], 1))


@pytest.mark.parametrize(
    "use", [scalar_among_the_written, memory_under_two_storages, error_at_the_first_element]
)
def test_the_cpu_takes_elements_in_order(cpu_kernels, use):
    def program():
        large, small = tensors("cpu", shapes=[(1 << 16,), ()])
        return use(large, small), large * 2 + 1, small

    check(program, expect="launches")
