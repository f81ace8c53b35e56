"""Gathers and scatters inside fused kernels."""

import pytest
import torch
import torch.nn.functional as F

import eagerlayout
from tests.lazy import expect_state, hidden, plain
from tests.processes import run_python
from tests.support import CLOSE, EXACT, check, on_every_backend, raised


def indices(device, shape, high, low=0, dtype=torch.int64):
    with torch._C._DisableTorchDispatch():
        return torch.randint(low, high, shape, device=device, dtype=dtype)


# Each takes a table of shape (2, 16, 4, 4).
GATHERS = {
    "embedding": lambda x: F.embedding(indices(x.device, (3, 5), 16), x.view(16, 32)),
    "embedding by int32": lambda x: F.embedding(
        indices(x.device, (7,), 16, dtype=torch.int32), x.view(16, 32)
    ),
    **{
        f"index_select {dim}": lambda x, dim=dim: x.index_select(dim, indices(x.device, (19,), 2))
        for dim in range(4)
    },
    "index_select of one": lambda x: x.index_select(1, indices(x.device, (), 8)),
    **{
        f"gather {dim}": lambda x, dim=dim: x.gather(dim, indices(x.device, x.shape, 2)) for dim in (0, 1, -1)
    },
    "gather of few": lambda x: x.gather(1, indices(x.device, (2, 1, 4, 4), 8)),
    "expanded gather": lambda x: x.gather(1, indices(x.device, (1, 11, 1, 1), 8).expand(2, 11, 4, 4)),
    "index": lambda x: x[indices(x.device, (3, 2), 2, -2)],
    "inner index": lambda x: x[:, :, indices(x.device, (9,), 4, -4)],
    "two indices": lambda x: x[:, :, indices(x.device, (5, 1), 4, -4), indices(x.device, (6,), 4)],
    "pending index": lambda x: x[:, indices(x.device, (5,), 4) * 2 - 7],
    "nested": lambda x: x.index_select(1, indices(x.device, (3,), 8)).index_select(
        1, indices(x.device, (1,), 3)
    ),
    "of a concatenation": lambda x: torch.cat([x, x * 2], 1).index_select(1, indices(x.device, (3,), 16)),
    "across a concatenation": lambda x: torch.cat([x, x * 2], 2).index_select(1, indices(x.device, (2,), 8)),
    "padded": lambda x: F.pad(x.index_select(3, indices(x.device, (5,), 4)), (2, 3, 1, 0)),
    "of sums": lambda x: (x.sum(3) * 2).index_select(1, indices(x.device, (2,), 8)),
}


@on_every_backend
@pytest.mark.parametrize(
    "make", [plain, lambda device: plain(device) * 2 + 1, hidden], ids=["plain", "pending", "hidden"]
)
@pytest.mark.parametrize("name", GATHERS)
def test_gather(device, name, make):
    def program():
        picked = expect_state(GATHERS[name](make(device)), "pending")
        return picked * 2, picked.sum(-1), picked

    check(program, expect={"launches": bool, "replays": 0}, tolerance=EXACT, repeats=1)


@pytest.mark.parametrize("name", GATHERS)
def test_gather_while_kernels_compile(forced, name):
    check(lambda: expect_state(GATHERS[name](plain("cpu") * 2), "pending"), expect="replays", tolerance=EXACT)


@on_every_backend
def test_table_and_index_may_change_afterwards(device):
    def program():
        table, index = plain(device, (8, 8)), indices(device, (5,), 8)
        picked = expect_state(table[index], "pending")
        table.mul_(2)
        index.fill_(1000)
        return picked, table

    check(program, expect="launches", tolerance=EXACT)


@pytest.mark.parametrize("bad", [8, -9, 2**32])
@pytest.mark.parametrize(
    "op",
    [
        lambda x, i: F.embedding(i, x),
        lambda x, i: x.index_select(0, i),
        lambda x, i: x.gather(0, i[:, None].expand(2, 8)),
        lambda x, i: x[i],
        lambda x, i: F.cross_entropy(x[:2], i),
    ],
)
def test_the_cpu_raises_for_an_index_out_of_range(cpu_kernels, op, bad):
    def program():
        x = plain("cpu", (8, 8)) * 2
        return raised(lambda: op(x, torch.tensor([0, bad]))), op(x, torch.tensor([0, 7]))

    assert program()[0]
    check(program, expect="launches")


@pytest.mark.gpu
@pytest.mark.parametrize("call", ["F.embedding(i, x)", "x[-i - 1]", "x.clone().index_add_(0, i, x[:2] * 2)"])
def test_a_gpu_asserts_even_if_the_result_is_dropped(call):
    program = f"""
        import torch, torch.nn.functional as F, eagerlayout
        x, i = torch.ones(8, 8, device="cuda"), torch.tensor([0, 8], device="cuda")
        with eagerlayout.enable():
            {call}
            torch.cuda.synchronize()
    """
    result = run_python(program, check=False, EAGERLAYOUT_FORCE=1)
    assert (
        "device-side assert" in result.stderr and "an index is out of range" in result.stderr + result.stdout
    )


SCATTERS = {
    "index_add": lambda x, s, i: x.index_add(0, i, s),
    "index_add_": lambda x, s, i: x.index_add_(0, i, s, alpha=2),
    "inner index_add_": lambda x, s, i: x.index_add_(1, i, s.T),
    "scatter_add": lambda x, s, i: x.scatter_add(0, i[:, None].expand_as(s), s),
    "scatter_add_": lambda x, s, i: x.scatter_add_(0, indices(x.device, s.shape, 16), s),
    "of a constant": lambda x, s, i: x.scatter_add_(0, i[:1, None].expand_as(s), s[:1, :1].expand_as(s)),
    "of itself": lambda x, s, i: x.index_add_(0, i, x[i] * s),
    "of a reduction": lambda x, s, i: x.index_add_(0, i, s - s.amax(1, keepdim=True)),
    "into a view": lambda x, s, i: x.T.index_add_(0, i, s),
}


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("name", SCATTERS)
def test_scatter(gpu, name, lazy):
    def program():
        x = plain(gpu, (16, 16))
        x = x * 2 if lazy else x
        earlier = x + 1
        return SCATTERS[name](x, plain(gpu, (40, 16)) * 3, indices(gpu, (40,), 16)), x, earlier

    check(program, expect={"launches": bool, "replays": 0}, tolerance=EXACT)
    with eagerlayout.explain() as report, eagerlayout.enable():
        program()
    assert not [entry for entry in report.entries if entry.kind == "fallback" and "_add" in entry.op]


@pytest.mark.parametrize("index_by_pixel", [False, True])
def test_a_scatters_index_and_source_need_different_layouts_of_one_tensor(gpu, index_by_pixel):
    def program():
        x = hidden(gpu)
        by_pixel = x.contiguous(memory_format=torch.channels_last).permute(0, 2, 3, 1).flatten()[::7]
        index, source = (by_pixel, x.flatten()[::7])[:: 1 if index_by_pixel else -1]
        return source.new_zeros(2).scatter_add_(0, index.gt(0).long(), source.sign())

    check(program, expect={"launches": bool, "replays": 0}, tolerance=EXACT)


def test_message_passing_stores_nothing_for_each_edge(gpu):
    nodes, edges, width = 16, 400, 32

    def program():
        x, weights = plain(gpu, (nodes, width)).requires_grad_(), plain(gpu, (edges, 1)).requires_grad_()
        source, target = (indices(gpu, (edges,), nodes) for _ in range(2))
        messages = x.index_select(0, source) * weights
        out = x.new_zeros(nodes, width).scatter_add_(0, target[:, None].expand_as(messages), messages)
        del messages
        return out, torch.autograd.grad(out, (x, weights), plain(gpu, (nodes, width)))

    check(program, expect="launches", tolerance=EXACT)
    with eagerlayout.explain() as report, eagerlayout.enable():
        program()
    stored = [entry for entry in report.entries if entry.kind == "fusion"]
    assert max(entry.bytes // entry.count for entry in stored) < edges * width


def test_a_scatter_is_eagers_when_torch_is_deterministic(gpu):
    torch.use_deterministic_algorithms(True)
    try:
        with eagerlayout.explain() as report, eagerlayout.enable():
            plain(gpu, (4, 8)).index_add_(0, indices(gpu, (9,), 4), plain(gpu, (9, 8)) * 2)
    finally:
        torch.use_deterministic_algorithms(False)
    assert "torch is asked to be deterministic" in str(report)


@on_every_backend
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("shape", [(6, 9), (2, 9, 4, 5), (2, 9, 3, 2, 4)], ids=str)
def test_cross_entropy(device, shape, weighted, reduction):
    def program():
        x = torch.randn(shape, device=device, requires_grad=True)
        weight = torch.rand(9, device=device) if weighted else None
        target = indices(device, (shape[0], *shape[2:]), 9, -1)
        loss = F.cross_entropy(x * 2, target, weight, ignore_index=-1, reduction=reduction)
        return loss, torch.autograd.grad(loss, x, torch.rand_like(loss))

    check(program, expect={"launches": bool, "replays": 0}, tolerance=CLOSE, repeats=1)
    with eagerlayout.explain() as report, eagerlayout.enable():
        program()
    assert not [entry for entry in report.entries if entry.kind == "fallback" and "nll" in entry.op]
