"""Finds the first thing that a program sees differently with eagerlayout."""

import functools
import itertools
import math
from typing import NamedTuple

import torch

from tests.idle_mode import IdleMode

from . import machine
from .rounding import OtherRounding

# The second run finds every decision, plan and folded weight cached.
RUNS = ("cold", "warm")
# An error is rounding if it is this many roundings of the largest element...
ROUNDINGS = 4
# ...or this many times what other rounding does to stock eager, in one of so many trials.
MARGIN = 4
TRIALS = 40
# How often stock eager is run again, to see whether it agrees with itself.
RERUNS = 3


class Difference(NamedTuple):
    # An observation's kind, or "crash".
    kind: str
    text: str


def _distance(got, want):
    if got.shape != want.shape:
        return math.inf
    got, want = got.double(), want.double()
    same = (got == want) | (got.isnan() & want.isnan())
    return (got - want).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0).max().item()


def _excess(got, want):
    if torch.equal(got, want):
        return 0
    if not want.is_floating_point():
        return _distance(got, want)
    limits = torch.finfo(want.dtype)
    largest = want.nan_to_num(0, 0, 0).abs().max().item() if want.numel() else 0
    return _distance(got, want) - ROUNDINGS * limits.eps * max(largest, limits.tiny)


def _describe(got, want):
    if isinstance(want, dict):
        keys = [key for key in want | got if got.get(key) != want.get(key)]
        got, want = ({key: seen.get(key) for key in keys} for seen in (got, want))
    return f"{got}, but in eager {want}"


def _values_at(observations, where):
    return [each.seen for each in observations if each.kind == "values" and each.where == where]


def first_difference(program, device):
    @functools.cache
    def rounded_otherwise(trial):
        return machine.run(program, device, around=functools.partial(OtherRounding, trial))

    @functools.cache
    def run_again(trial):
        return machine.run(program, device)

    def counterparts(position, rerun, trials):
        """The same value in other runs of stock eager, if they got as far as computing it."""
        stock = want[position]
        earlier = len(_values_at(want[:position], stock.where))
        for trial in range(trials):
            found = _values_at(rerun(trial), stock.where)[earlier : earlier + 1]
            yield from (other for other in found if other.shape == stock.seen.shape)

    def is_excused(excess, position):
        """Whether other rounding, or merely running again, moves stock eager's value about as far."""
        others = itertools.chain(
            counterparts(position, rounded_otherwise, TRIALS), counterparts(position, run_again, RERUNS)
        )
        return any(excess <= MARGIN * _distance(other, want[position].seen) for other in others)

    def is_any_modes_doing(mine, position):
        """Under any dispatch mode, torch names some autograd nodes otherwise and takes other backward paths.

        That may change the wording of an error, or a gradient's strides, but nothing else.
        """
        stock = want[position]
        if stock.kind == "metadata":
            harmless = mine.seen | {"strides": None} == stock.seen | {"strides": None}
        else:
            harmless = stock.kind == "error" and None not in (mine.seen, stock.seen)
        return harmless and machine.run(program, device, around=IdleMode)[position] == mine

    want = machine.run(program, device)
    for run in RUNS:
        got = machine.run(program, device, optimised=True)
        for position, (mine, stock) in enumerate(zip(got, want, strict=True)):
            where = f"{run} run, {stock.where}"
            if mine[:2] != stock[:2]:
                return Difference("error", f"{run} run: {_describe(mine, stock)}")
            if stock.kind == "values":
                if (excess := _excess(mine.seen, stock.seen)) > 0 and not is_excused(excess, position):
                    return Difference("values", f"{where}: off by {excess:.3g}, more than rounding explains")
            elif mine.seen != stock.seen and not is_any_modes_doing(mine, position):
                return Difference(stock.kind, f"{where}: {_describe(mine.seen, stock.seen)}")
    return None
