"""Runs one call from a database in stock eager and with eagerlayout, on operands in each state."""

import collections
import copy
import warnings

import torch
from torch.utils import _pytree

import eagerlayout
from tests.idle_mode import IdleMode
from tests.operands import STATES
from tests.support import assert_same, state_of

_TOLERANCES = {torch.float64: 1e-7, torch.float32: 3e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def tensors_in(tree):
    return [leaf for leaf in _pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _map_tensors(function, tree):
    """Unlike `tree_map`, leaves `torch.Size` and other containers without tensors as they are."""
    if isinstance(tree, torch.Tensor):
        return function(tree)
    if isinstance(tree, dict):
        return {key: _map_tensors(function, value) for key, value in tree.items()}
    return type(tree)(_map_tensors(function, item) for item in tree) if type(tree) in (list, tuple) else tree


def _copied(tensor):
    source = tensor.detach()
    return (copy.deepcopy(source) if tensor.layout == torch.strided else source.clone()).requires_grad_(
        tensor.requires_grad
    )


def gradients(results, leaves, state):
    results = [t for t in tensors_in(results) if t.requires_grad and t.layout == torch.strided]
    leaves = [leaf for leaf in leaves if leaf.requires_grad]
    if not results or not leaves:
        return ()
    generator = torch.Generator().manual_seed(0)
    seeds = [state(torch.randn(t.shape, generator=generator).to(t.device, t.dtype)) for t in results]
    return torch.autograd.grad(results, leaves, seeds, allow_unused=True)


class Comparison:
    """Gathers differences, so that one run reports every op that has any."""

    def __init__(self, exceptions):
        self._exceptions = exceptions
        self._failures = {}
        self._states = collections.Counter()

    def _outcome(self, call, operands, state, block):
        operands = _map_tensors(_copied, operands)
        torch.default_generator.manual_seed(0)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(0)
        with warnings.catch_warnings(), block:
            warnings.simplefilter("ignore")
            warnings.filterwarnings("error", message="eagerlayout")
            operands = _map_tensors(state, operands)
            self._states.update(map(state_of, tensors_in(operands)))
            try:
                return call(operands, state), tensors_in(operands)
            except Exception as error:
                return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"

    def add(self, name, call, operands, dtype, **options):
        """`call(operands, state)` returns all that is to be compared."""
        exception = self._exceptions.get(name)
        if name in self._failures or (exception and exception.compares == "nothing"):
            return
        if dtype == torch.float64 and any(each.dtype == torch.float32 for each in tensors_in(operands)):
            # Its gradient is a float32 sum.
            dtype = torch.float32
        for state in STATES:
            reference = IdleMode() if exception and exception.compares == "idle mode" else torch.enable_grad()
            want = self._outcome(call, operands, state, reference)
            got = self._outcome(call, operands, state, eagerlayout.enable(**options))
            if exception and exception.compares == "metadata":
                with torch.no_grad():
                    for tensor in tensors_in((got, want)):
                        tensor.untyped_storage().fill_(0)
            try:
                _assert_same(got, want, _TOLERANCES.get(dtype, _TOLERANCES[torch.float32]))
            except AssertionError as error:
                shapes = [tuple(tensor.shape) for tensor in tensors_in(operands)]
                text = " ".join(str(error).split())[:300]
                self._failures[name] = f"{name}, {dtype}, {state.__name__} {shapes}: {text}"
                return

    def finish(self, state="hidden"):
        assert not self._failures, "\n".join([f"{len(self._failures)} differ", *self._failures.values()])
        assert state is None or self._states[state] > 0, self._states


def _assert_same(got, want, tolerance):
    if isinstance(got, str) or isinstance(want, str):
        got, want = (outcome if isinstance(outcome, str) else "no error" for outcome in (got, want))
        assert got == want, f"{got}, but in eager {want}"
        return
    # Integers are exact, and a float's error is measured against the largest element that it may have met.
    floats = [
        t for t in tensors_in(want) if t.is_floating_point() and t.layout == torch.strided and t.numel()
    ]
    largest = max((t.detach().float().nan_to_num(0, 0, 0).abs().max().item() for t in floats), default=0)
    assert_same(got, want, rtol=tolerance, atol=tolerance * min(max(largest, 1), 10))
    for mine, stock in zip(tensors_in(got), tensors_in(want), strict=True):
        if stock.layout == torch.strided and not (stock.is_floating_point() or stock.is_complex()):
            assert torch.equal(mine, stock), "integer results differ"
