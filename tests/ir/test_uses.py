"""A reference to a node that is not a use of its value changes no kernel, and keeps the value right."""

import pytest
import torch
import torch.nn.functional as F

import eagerlayout
from eagerlayout.runtime import process
from tests.lazy import plain
from tests.networks import conv_and_norm, images
from tests.support import CLOSE


def reference_to(tensor):
    return process.start().extension.reference_to(tensor)


def chain(device, keep):
    """The sum reads three times its own bytes, so a kernel stores it if it has another use."""
    total = plain(device) + plain(device) + plain(device)
    return total.relu(), keep(total)


def kernels_and_bytes(program):
    with eagerlayout.explain() as report, eagerlayout.enable():
        result, kept = program()
        result.roll(1)
        del kept
    return [(entry.detail, entry.count, entry.bytes) for entry in report.entries if entry.kind == "fusion"]


def test_a_use_is_stored_but_a_reference_is_not(device):
    alone = kernels_and_bytes(lambda: chain(device, lambda total: None))
    assert len(alone) == 1
    assert kernels_and_bytes(lambda: chain(device, reference_to)) == alone
    assert kernels_and_bytes(lambda: chain(device, lambda total: total)) != alone


@pytest.mark.parametrize(("keep", "folds"), [(reference_to, 1), (lambda tensor: tensor, 0)])
@torch.no_grad()
def test_a_use_prevents_a_fold_but_a_reference_does_not(forced, keep, folds):
    net, x = conv_and_norm(), images()
    with eagerlayout.enable():
        convolved = net[0](x)
        kept, result = keep(convolved), net[1](convolved)
        del convolved
        result.roll(1)
        assert eagerlayout.stats().folds == folds
        torch.testing.assert_close(kept() if callable(kept) else kept, net[0](x), **CLOSE)
    torch.testing.assert_close(result, net[1](net[0](x)), **CLOSE)


def test_the_input_of_a_referenced_node_is_not_overwritten(device):
    a = torch.randn(32, 32, device=device)
    with eagerlayout.enable():
        activation = F.gelu(a @ a)
        compute, result = reference_to(activation), activation * a
        del activation
        result.roll(1)
        assert eagerlayout.stats().launches == 1
        torch.testing.assert_close(compute(), F.gelu(a @ a), **CLOSE)
    torch.testing.assert_close(result, F.gelu(a @ a) * a, **CLOSE)
