"""What `explain()` found, as a table and as JSON."""

from __future__ import annotations

import dataclasses
import json
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

COSTS = ("restore", "snapshot", "flush", "sync", "wait", "uncovered", "replay", "fallback")
WORK = ("convolution", "fold", "fusion", "library")
# The table's limit, for every kind but fallbacks. `entries` and the JSON leave nothing out.
ROWS_PER_KIND = 5

_HEADER = ("kind", "count", "bytes", "op", "detail", "source", "module")
# The fields that entries must share to make one row of the table. Otherwise they are op, detail and source.
_SHARED_FIELDS = {
    **dict.fromkeys(("fallback", "library"), ("op", "detail")),
    **dict.fromkeys(("replay", "convolution", "fold", "fusion"), ("detail",)),
    "uncovered": ("detail", "source"),
}
_NOUNS = {"library": "library call", "uncovered": "uncovered op"}


@dataclass(frozen=True)
class Entry:
    """A decision, and how often it was taken at one line of one module.

    Attributes:
        kind: A cost: "restore" (a copy back to eager's layout), "snapshot" (a copy of a pending value's
            input), "flush" (pending work run early), "sync" (a wait for the GPU), "wait" (for another
            thread), "uncovered" (an op outside every block), "replay" (deferred ops run one by one) or
            "fallback" (an op that ran unfused). Or else work done: "convolution", "fold", "fusion" or
            "library" (a matmul, attention, a fused optimizer or a collective).
        op: The op at which it was taken; empty outside any op.
        detail: A cost's reason, a convolution's backend and layout, or a kernel's name.
        source: The user's file and line, and in a backward pass the autograd node. For an uncovered op, it is
            usually empty, or else names the thread.
        count: How many times.
        bytes: The size of the tensors concerned, over all those times. For an op, its arguments and results.
        module: The running module's path, such as "ResNet.layer1.0.conv1" or "AdamW.step()", if any.
        remedy: What to change, if anything helps.
    """

    kind: str
    op: str
    detail: str
    source: str
    count: int
    bytes: int
    module: str = ""
    remedy: str = ""


@dataclass(repr=False)
class Report:
    """Filled in when the `explain()` block ends.

    Attributes:
        entries: Costs and then work done, each with the most bytes first.
        notes: In plain words, why nothing was sped up, or less than might have been.
        kernels: The source of the kernels that ran, by name. Variants of one name are joined.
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
        lines = [f"eagerlayout: {', '.join(totals) or 'nothing recorded'}", *self.notes]
        if rows := [row for kind in COSTS + WORK for row in _rows(kind, self.entries)]:
            lines += ["", *_aligned([_HEADER, *rows])]
        if advice := _advice(self.entries):
            lines += ["", "What to change:", *advice]
        return "\n".join(lines)


def worst_first(entries: Iterable[Entry]) -> list[Entry]:
    return sorted(entries, key=lambda entry: (entry.kind not in COSTS, -entry.bytes, -entry.count))


def _merged(entries: Iterable[Entry], shared: Sequence[str]) -> list[Entry]:
    """One entry for each group, at the place where it did most. "(+2)" stands for two other places."""
    groups: dict[tuple[str, ...], list[Entry]] = {}
    for entry in worst_first(entries):
        groups.setdefault(tuple(getattr(entry, name) for name in shared), []).append(entry)
    return worst_first(
        dataclasses.replace(
            group[0],
            op=group[0].op if "op" in shared else "",
            source=_first_of([_short(entry.source) for entry in group]),
            module=_first_of([entry.module for entry in group]),
            count=sum(entry.count for entry in group),
            bytes=sum(entry.bytes for entry in group),
        )
        for group in groups.values()
    )


def _first_of(places: Sequence[str]) -> str:
    others = len(set(places) - {places[0], ""})
    return f"{places[0]} (+{others})" if places[0] and others else places[0]


def _rows(kind: str, entries: Sequence[Entry]) -> list[tuple[str, ...]]:
    shared = _SHARED_FIELDS.get(kind, ("op", "detail", "source"))
    shown = _merged((entry for entry in entries if entry.kind == kind), shared)
    if kind != "fallback" and (rest := shown[ROWS_PER_KIND:]):
        count, size = sum(entry.count for entry in rest), sum(entry.bytes for entry in rest)
        shown[ROWS_PER_KIND:] = [Entry("", "", f"and {len(rest)} more", "", count, size)]
    return [
        (e.kind, str(e.count), _size(e.bytes), e.op.removeprefix("aten::"), e.detail, e.source, e.module)
        for e in shown
    ]


def _advice(entries: Iterable[Entry]) -> list[str]:
    """Each remedy once, with its costliest reason and place."""
    lines = []
    for entry in _merged((entry for entry in entries if entry.remedy), ("remedy",)):
        place = " in ".join(filter(None, (entry.source, entry.module)))
        lines.append(f"- {place}{': ' if place else ''}{entry.detail}. {entry.remedy}")
    return lines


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
    return f"{count} {_NOUNS.get(kind, kind)}{'' if count == 1 else 'es' if kind.endswith('sh') else 's'}"


def _short(source: str) -> str:
    return source.rpartition(os.sep)[2]


def _size(count: int) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if count >= 1024**power:
            return f"{count / 1024**power:.1f} {unit}"
    return f"{count} B"
