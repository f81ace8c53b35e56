"""What `explain()` found, as a table and as JSON."""

from __future__ import annotations

import dataclasses
import json
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

COSTS = ("restore", "snapshot", "flush", "fallback", "wait")
WORK = ("convolution", "fold", "fusion")
# The table's limits. `entries` and the JSON leave nothing out.
COST_ROWS = 10
ROWS_PER_KIND_OF_WORK = 5

_HEADER = ("kind", "count", "bytes", "op", "detail", "source")


@dataclass(frozen=True)
class Entry:
    """A decision, and how often it was taken at one line.

    Attributes:
        kind: A cost: "restore" (a copy back to eager's layout), "snapshot" (pending work or a copy, done
            because an input was about to change), "flush" (pending work run early), "fallback" (an op that
            could not be fused) or "wait" (for the launch thread). Or else work done: "convolution", "fold" or
            "fusion".
        op: The op at which it was taken; empty outside any op.
        detail: A cost's reason, a convolution's backend and layout, or a kernel's name.
        source: The user's file and line, and in a backward pass the autograd node.
        count: How many times.
        bytes: The size of the tensors concerned, over all those times.
    """

    kind: str
    op: str
    detail: str
    source: str
    count: int
    bytes: int


@dataclass(repr=False)
class Report:
    """Filled in when the `explain()` block ends.

    Attributes:
        entries: Costs and then work done, each with the most bytes first.
        notes: In plain words, why nothing was sped up, or less than might have been.
        kernels: The Triton source of the kernels that ran, by name. Variants of one name are joined.
    """

    entries: list[Entry] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    kernels: dict[str, str] = field(default_factory=dict)

    def to_json(self) -> str:
        """An object with the keys "entries", "notes" and "kernels"."""
        return json.dumps(dataclasses.asdict(self), indent=2)

    def __repr__(self) -> str:
        counts: Counter[str] = Counter()
        for entry in self.entries:
            counts[entry.kind] += entry.count
        totals = [_counted(counts[kind], kind) for kind in WORK + COSTS if counts[kind]]
        rows = _rows([entry for entry in self.entries if entry.kind in COSTS], COST_ROWS)
        for kind in WORK:
            rows += _rows(_by_detail(e for e in self.entries if e.kind == kind), ROWS_PER_KIND_OF_WORK)
        lines = [f"eagerlayout: {', '.join(totals) or 'nothing recorded'}", *self.notes]
        return "\n".join([*lines, "", *_aligned([_HEADER, *rows])] if rows else lines)


def worst_first(entries: Iterable[Entry]) -> list[Entry]:
    return sorted(entries, key=lambda entry: (entry.kind not in COSTS, -entry.bytes))


def _by_detail(entries: Iterable[Entry]) -> list[Entry]:
    """One entry for each strategy or kernel, at the line where it did most."""
    merged: dict[str, Entry] = {}
    for entry in entries:
        first = merged.setdefault(entry.detail, dataclasses.replace(entry, op="", count=0, bytes=0))
        merged[entry.detail] = dataclasses.replace(
            first, count=first.count + entry.count, bytes=first.bytes + entry.bytes
        )
    return worst_first(merged.values())


def _rows(entries: Sequence[Entry], limit: int) -> list[tuple[str, ...]]:
    shown, rest = list(entries[:limit]), entries[limit:]
    if rest:
        count, size = sum(entry.count for entry in rest), sum(entry.bytes for entry in rest)
        shown.append(Entry("", "", f"and {len(rest)} more", "", count, size))
    return [
        (e.kind, str(e.count), _size(e.bytes), e.op.removeprefix("aten::"), e.detail, _short(e.source))
        for e in shown
    ]


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    sides = [">" if name in ("count", "bytes") else "<" for name in _HEADER]
    return [
        "  ".join(
            f"{cell:{side}{width}}" for cell, side, width in zip(row, sides, widths, strict=True)
        ).rstrip()
        for row in rows
    ]


def _counted(count: int, kind: str) -> str:
    return f"{count} {kind}{'' if count == 1 else 'es' if kind.endswith('sh') else 's'}"


def _short(source: str) -> str:
    return source.rpartition(os.sep)[2]


def _size(count: int) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if count >= 1024**power:
            return f"{count / 1024**power:.1f} {unit}"
    return f"{count} B"
