"""Data-parallel and sharded training under torchrun, switched on by the variable alone."""

import shutil
import sys

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import eagerlayout
from tests.lazy import hidden, is_on
from tests.processes import REPOSITORY, run
from tests.support import check, state_of


@pytest.mark.parametrize(
    ("ranks", "job"),
    [
        (2, "cpu gloo ddp ddp_bucket_views fsdp"),
        # SyncBatchNorm needs a GPU, and syncs only with a second rank, which NCCL refuses on the same GPU.
        pytest.param(2, "cuda gloo ddp sync_batch_norm", marks=pytest.mark.gpu),
        pytest.param(1, "cuda nccl ddp ddp_bucket_views sync_batch_norm fsdp", marks=pytest.mark.gpu),
    ],
)
def test_ranks_train_as_in_eager_and_stay_optimised(ranks, job, tmp_path):
    shutil.copy(REPOSITORY / "eagerlayout.pth", tmp_path)
    (tmp_path / "sitecustomize.py").write_text(f"import site; site.addsitedir({str(tmp_path)!r})")
    run(
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        *("--module", "tests.workflows.distributed_job", *job.split()),
        PYTHONPATH=f"{tmp_path}:{REPOSITORY}",
        EAGERLAYOUT=1,
        EAGERLAYOUT_FORCE=1,
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
        OMP_NUM_THREADS=1,
    )


@pytest.fixture
def group_that_moves_no_data():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize(
    "collective",
    [
        lambda x: dist.all_reduce(x, async_op=True),
        lambda x: dist.broadcast(x, 0, async_op=True),
        lambda x: dist.isend(x, 1),
        lambda x: dist.reduce_scatter(torch.empty(x.shape), [x, x], async_op=True),
    ],
    ids=["all_reduce", "broadcast", "send", "reduce_scatter"],
)
def test_collective_after_the_block_has_its_data_before_the_backend_asks(
    forced, group_that_moves_no_data, collective
):
    """NCCL orders its stream first, and so would not wait for a change of layout."""
    with eagerlayout.enable():
        x = hidden("cpu")
    assert state_of(x) == "hidden"
    collective(x)
    assert state_of(x) == "plain"


@pytest.fixture
def group_of_one(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("as_bucket_views", [False, True])
def test_gradients_are_computed_straight_into_ddps_buckets(device, group_of_one, as_bucket_views):
    def program():
        layers = torch.nn.Sequential(*(torch.nn.Linear(16, 16, bias=False, device=device) for _ in range(4)))
        model = DistributedDataParallel(layers, gradient_as_bucket_view=as_bucket_views)
        # The second step rebuilds the buckets.
        for _ in range(3):
            model.zero_grad()
            with torch.autocast(device, torch.bfloat16):
                loss = model(torch.randn(8, 16, device=device)).float().sum()
            with eagerlayout.explain() as report:
                loss.backward()
        fused = [each.detail for each in report.entries if each.kind == "fusion" for _ in range(each.count)]
        assert not is_on() or sum("cast" in name and "mul" in name for name in fused) == len(layers), fused
        return [parameter.grad for parameter in model.parameters()]

    check(program, expect="launches")


def test_writes_to_a_bucket_are_queued_and_a_hook_sees_them(device, slow_thread, group_of_one):
    def program():
        layers = torch.nn.Sequential(*(torch.nn.Linear(16, 16, bias=False, device=device) for _ in range(12)))
        model, seen = DistributedDataParallel(layers, gradient_as_bucket_view=True), []
        for _ in range(3):
            model.zero_grad()
            x = torch.randn(8, 16, device=device, requires_grad=True)
            first = layers[2].register_full_backward_hook(
                lambda *_: seen.append(layers[-1].weight.grad.unique())
            )
            with torch.autocast(device, torch.bfloat16):
                loss = model(x).float().sum()
            eagerlayout.reset_stats()
            loss.backward()
            first.remove()
        return seen, [parameter.grad for parameter in model.parameters()]

    check(program, expect={"queued": bool, "waits": lambda count: count < 12})
