"""A fault loses no result and hangs nothing."""

import contextlib
import shutil
import signal

import pytest
import torch

import eagerlayout
from eagerlayout import native
from tests.lazy import expect_state, hidden, pending, plain, same_as_eager
from tests.networks import classifier, loss_of
from tests.processes import run_python
from tests.shortage import SIDE, little_memory, out_of_memory
from tests.support import CLOSE, check, raised

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def large_sum(device):
    """A pending square, and its last row. Its kernel is compiled already, which needs memory too."""
    row = plain(device, (SIDE,))
    (row[:, None] + row).data_ptr()
    # First, since reading a value flushes the lane once the process has used a side stream.
    last_row = (row[-1] + row).tolist()
    return expect_state(row[:, None] + row, "pending"), last_row


@pytest.mark.parametrize("read", [lambda t: t.data_ptr(), torch.trace], ids=["barrier", "op"])
@pytest.mark.parametrize("device", DEVICES)
def test_value_survives_running_out_of_memory_while_it_is_computed(forced, device, read):
    with eagerlayout.enable():
        square, last_row = large_sum(device)
        with little_memory(device):
            expect_state(square, "pending")
            with out_of_memory(device):
                read(square)
        assert square[-1].tolist() == last_row


@pytest.mark.parametrize("device", DEVICES)
def test_running_out_of_memory_at_the_end_of_a_block_still_leaves_it(forced, device):
    with contextlib.ExitStack() as shortage, out_of_memory(device), eagerlayout.enable():
        small = pending(device)
        square, last_row = large_sum(device)
        shortage.enter_context(little_memory(device))
    assert torch._C._len_torch_dispatch_stack() == 0
    assert square[-1].tolist() == last_row
    assert (small % 2 == 1).all()


@pytest.mark.parametrize("device", DEVICES)
def test_write_is_refused_if_its_readers_cannot_be_saved(forced, device):
    x = torch.ones(SIDE, SIDE, device=device)
    with eagerlayout.enable():
        reader = expect_state(x * 2, "pending")
        with little_memory(device), out_of_memory(device):
            x.untyped_storage().fill_(0)
        assert x[0, 0].item() == 1
        x.untyped_storage().fill_(0)
        assert (reader[0, 0].item(), x[0, 0].item()) == (2, 0)


@pytest.mark.parametrize("device", DEVICES)
def test_write_is_made_with_no_memory_and_no_kernel_yet(device):
    weight, first, second = (torch.full((SIDE, SIDE), value, device=device) for value in (1.0, 6.0, 4.0))
    with eagerlayout.enable():
        # The compiler starts while there is memory.
        warm = first.cos().sin()
        eagerlayout.wait_for_kernels()
        del warm
        # Setting a GPU's limit performs the writes so far.
        with little_memory(device):
            second.mul_(4)
            expect_state(weight.addcdiv_(first.neg(), second.abs().sub_(13), value=3), "pending")
            eagerlayout.reset_stats()
            assert (weight[-1, -1].item(), second[-1, -1].item()) == (-5, 16)
    assert eagerlayout.stats().replays and eagerlayout.stats().launches


@pytest.mark.parametrize("device", DEVICES)
def test_write_that_eager_would_not_have_reached_is_dropped(forced, device):
    total, steps = torch.zeros(SIDE, device=device), torch.zeros(8, device=device)
    row = torch.ones(SIDE, device=device)
    with eagerlayout.enable():
        # The compiler starts while there is memory.
        row.cos().data_ptr()
        with little_memory(device):
            steps.add_(1)
            # A kernel can flip a concatenation only once that is stored.
            flipped = torch.cat([row[:, None] + row, row[:, None] - row]).flip(0)
            expect_state(total.add_(flipped.sum(0)), "pending")
            del flipped
            with out_of_memory(device):
                total.tolist()
        assert (total.sum().item(), steps.sum().item()) == (0, 8)


def test_exception_in_mid_chain_loses_nothing(device):
    def program():
        values = []

        def chain():
            values.append(hidden(device) * 2)
            values.append(values[0].add_(1).relu())
            values[1].add_(plain(device, (3,)))

        return raised(chain), values, values[1] + 1

    same_as_eager(program)


def test_exception_in_mid_backward_leaves_the_gradients_so_far(device):
    def fail(grad):
        raise ValueError("a hook failed")

    def program():
        model = classifier(device)
        handle = model[1].weight.register_hook(fail)
        error = raised(loss_of(model, device).backward)
        handle.remove()
        partial = model[3].weight.grad.clone()
        model.zero_grad()
        loss_of(model, device).backward()
        return error, partial, [parameter.grad for parameter in model.parameters()]

    check(program, expect="hidden_convs", tolerance=CLOSE)


@pytest.mark.parametrize("device", DEVICES)
def test_ctrl_c_inside_the_runtimes_python_reaches_the_program(device):
    script = f"""
        import inspect, itertools, sys, torch, eagerlayout
        import torch.nn.functional as F
        from tests.lazy import plain
        from tests.support import assert_same

        def program():
            torch.manual_seed(0)
            x = F.conv2d(plain({device!r}), plain({device!r}, (16, 16, 1, 1))) * 2 + 1
            return x, x.relu().sum(1).tolist()

        def interrupt_at_call(number):
            calls = itertools.count()

            def profile(frame, event, argument):
                ours = frame.f_globals.get("__name__", "").startswith("eagerlayout.")
                # Python itself swallows what a generator raises while it is closed.
                if event == "call" and ours and not frame.f_code.co_flags & inspect.CO_GENERATOR:
                    if next(calls) == number:
                        sent.append(number)
                        raise KeyboardInterrupt

            sys.setprofile(profile)

        want, sent, caught = program(), [], []
        with eagerlayout.enable():
            # Each attempt caches more decisions, and so gets further before it is interrupted.
            for number in itertools.count(0, 3):
                try:
                    interrupt_at_call(number)
                    program()
                    break
                except KeyboardInterrupt:
                    caught.append(number)
                finally:
                    sys.setprofile(None)
            assert_same(program(), want)
        eagerlayout.wait_for_kernels()
        assert caught == sent and len(caught) > 3, (caught, sent)
        assert eagerlayout.stats().launches > 0
    """
    run_python(script, EAGERLAYOUT_FORCE=1, TRITON_INTERPRET=int(device == "cpu"))


@pytest.fixture
def cache_with_no_kernels(tmp_path):
    (tmp_path / "native").mkdir(mode=0o700)
    shutil.copy(native.build.build(), tmp_path / "native")
    return tmp_path


TRAIN = """
import torch, eagerlayout
from tests.networks import classifier, images
from tests.support import HALF, check

model, x = classifier(device), images(device, size=16)

def program():
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
        loss = model(x).square().mean()
    return torch.autograd.grad(loss, list(model.parameters()))
"""


@pytest.mark.parametrize("device", DEVICES)
def test_read_only_cache_still_serves_the_extension(device, cache_with_no_kernels):
    # Permissions do not bind root, but a file in the folder's place does.
    (cache_with_no_kernels / "kernels").touch()
    script = f"""device = {device!r}{TRAIN}
eagerlayout.enable(program)()
eagerlayout.wait_for_kernels()
check(program, expect="launches" if device == "cuda" else "hidden_convs", tolerance=HALF)
"""
    scratch = cache_with_no_kernels / "scratch"
    scratch.mkdir()
    cache_with_no_kernels.chmod(0o500)
    try:
        result = run_python(script, EAGERLAYOUT_CACHE_DIR=cache_with_no_kernels, TMPDIR=scratch)
    finally:
        cache_with_no_kernels.chmod(0o700)
    assert "building" not in result.stderr


@pytest.mark.parametrize("ending", ["pass", "sys.exit(3)", "signal.raise_signal(signal.SIGINT)"])
@pytest.mark.parametrize("device", DEVICES)
def test_exit_with_pending_values_and_compiles_in_flight(device, ending, cache_with_no_kernels):
    script = f"""device = {device!r}{TRAIN}
import atexit, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
eagerlayout.enable().__enter__()
program()
read, never_read = model[0](x) * 2, model[0](x) * 3
assert eagerlayout.stats().hidden_convs > 0
atexit.register(lambda: print(read.isfinite().all().item()))
{ending}
"""
    result = run_python(script, check=False, EAGERLAYOUT_CACHE_DIR=cache_with_no_kernels)
    status = {"pass": 0, "sys.exit(3)": 3}.get(ending, -signal.SIGINT)
    assert (result.returncode, result.stdout.strip()) == (status, "True"), result.stderr
    assert "eagerlayout:" not in result.stderr and "Exception ignored" not in result.stderr
