"""Prints docs/supported-ops.md from the op tables: `python -m eagerlayout.tools.supported_ops`."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from collections.abc import Iterable

import torch

from ..lowering import elementwise, table
from ..ops import classify, layouts
from ..ops.layouts import Constraint

_INTRODUCTION = """\
# Supported ops

<!-- Generated: python -m eagerlayout.tools.supported_ops > docs/supported-ops.md -->

Every PyTorch op works inside `eagerlayout.enable()`. This page lists the ones that it speeds up or sees
through; any other runs eager's own kernel, on inputs in eager's layout. So does a listed op whose dtypes,
shapes or options are not covered, and `eagerlayout.explain()` then gives the reason.

The names are ATen's. Functions such as `conv2d`, `linear` and `cross_entropy` are made of these."""

_FAMILIES = {
    "copy": "Copies and casts",
    "reduction": "Reductions",
    "norm": "Norms",
    "activation": "Gated activations",
    "loss": "Losses",
    "foreach": "Multi-tensor ops",
}
_CONSTRAINTS = {
    Constraint.FOLLOWS: "These run channels-last when an input is, and their results stay so:",
    Constraint.CHANNELS_LAST: "These always run channels-last:",
    Constraint.DENSE: "These read any dense layout:",
    Constraint.CONTIGUOUS: "These are given contiguous inputs:",
}
_DTYPE_GROUPS = {"floats": elementwise.FLOATS, "integers": elementwise.INTEGERS}


def page() -> str:
    families = defaultdict(list)
    for row in table.ROWS.values():
        families[row.family].append(row.op._opname)
    del families["pointwise"]
    parts = [
        _INTRODUCTION,
        "## Convolutions",
        "These run in the layout that their backend wants. Without gradients, constants fold into them:",
        _listed(classify._CONVOLUTIONS),
        "## Matrix products",
        "Large ones are padded to the alignment of tensor cores. Without gradients, cast weights are kept:",
        _listed([*classify._WEIGHTS, "bmm"]),
        "## Fused ops",
        "### Pointwise",
        "Exact ops are bit-identical to eager, and stay fused under `exact=True`. "
        "[The CPU](cpu-kernels.md#what-they-compute) has a few exceptions.",
        _pointwise_table(),
    ]
    for family in sorted(families):
        parts += [f"### {_FAMILIES.get(family, family.capitalize())}", _listed(families[family])]
    parts += [
        "## Ops that keep a hidden layout",
        "Views neither copy nor compute a value:",
        _listed(classify._VIEWS),
    ]
    for constraint, text in _CONSTRAINTS.items():
        if names := [name for name, each in layouts._BUILT_IN.items() if each == constraint]:
            parts += [text, _listed(name.removeprefix("aten::") for name in names)]
    parts.append("`eagerlayout.register_layout_constraint()` says the same of a custom op.")
    return "\n\n".join(parts) + "\n"


def _listed(names: Iterable[str]) -> str:
    # The tables may name an op, such as a backward, that torch does not have.
    known = sorted({name for name in names if hasattr(torch.ops.aten, name)})
    return textwrap.fill(", ".join(f"`{name}`" for name in known), width=110)


def _pointwise_table() -> str:
    overloads = defaultdict(list)
    for op, row in elementwise.POINTWISE.items():
        overloads[op._opname, _dtypes(row.dtypes), row.exact].append(op)
    lines = ["| Op | Overloads | In place | Dtypes | Exact |", "| --- | --- | --- | --- | --- |"]
    for (name, dtypes, exact), ops in sorted(overloads.items()):
        names = ", ".join(sorted(op._overloadname for op in ops))
        in_place = any(map(elementwise.in_place_variant, ops))
        lines.append(f"| `{name}` | {names} | {_yes(in_place)} | {dtypes} | {_yes(exact)} |")
    return "\n".join(lines)


def _dtypes(dtypes: frozenset[torch.dtype]) -> str:
    groups = {name: group for name, group in _DTYPE_GROUPS.items() if group <= dtypes}
    rest = sorted(str(dtype).removeprefix("torch.") for dtype in dtypes.difference(*groups.values()))
    return ", ".join([*groups, *rest])


def _yes(value: bool) -> str:
    return "yes" if value else "no"


if __name__ == "__main__":
    print(page(), end="")
