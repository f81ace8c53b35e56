"""`explain()`: records the runtime's decisions, and works out why there were none."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Iterator

import torch

from ..compile import cpp, pool
from ..config.settings import Settings, flag
from ..lowering.reasons import Reason
from ..runtime import blocks, process, scope
from ..runtime.mode import Mode
from . import module_path, remedies, source_line
from .report import Entry, Report, worst_first

# Beyond this many, new entries are added up by kind alone.
MAX_ENTRIES = 16384


@contextlib.contextmanager
def explain() -> Iterator[Report]:
    """Records what eagerlayout does during the block, on every thread, and what gets in its way.

    It may stand inside or outside `enable()`, and enables nothing itself. Recording takes host time, so do
    not time the same step. The report is filled in when the block ends::

        with eagerlayout.explain() as report, eagerlayout.enable():
            step()
        print(report)
    """
    report = Report(notes=["The report is filled in when the explain() block ends."])
    recorder = Recorder()
    recorder.start()
    try:
        yield report
    finally:
        recorder.stop()
        vars(report).update(vars(recorder.report()))


class Recorder:
    """Holds no lock of its own: `_record` runs under the runtime's, which other threads may await."""

    def __init__(self) -> None:
        # From kind, op, detail, source, module and remedy to count and bytes.
        self._totals: dict[tuple[str, str, str, str, str, str], list[int]] = {}
        # The native ids of the threads that were in a block at some time, and of the one that asked.
        self._covered_threads = {threading.get_native_id()}
        self._settings: set[Settings] = set()
        self._failed_to_start = False
        self._runtime: process.Runtime | None = None

    def __len__(self) -> int:
        return len(self._totals)

    def start(self) -> None:
        """Leaves starting the runtime, which may mean building it, to `enable()`."""
        scope.on_enable.append(self._enabled)
        self._listen()
        if (mode := blocks.current_mode()) is not None:
            self._enabled(mode)

    def stop(self) -> None:
        scope.on_enable.remove(self._enabled)
        if self._runtime is not None:
            self._runtime.stop_listening(self._record)

    def report(self) -> Report:
        if self._runtime is not None:
            self._runtime.extension.report_uncovered_ops()
        entries = worst_first(
            Entry(kind, op, detail, source, count, size, module, remedy)
            for (kind, op, detail, source, module, remedy), (count, size) in self._totals.copy().items()
        )
        sources = self._runtime.kernels.sources if self._runtime else {}
        names = [entry.detail for entry in entries if entry.kind == "fusion" and entry.detail in sources]
        kernels = {name: "\n\n".join(sources[name].values()) for name in dict.fromkeys(names)}
        return Report(entries, self._notes(entries), kernels)

    def _enabled(self, mode: Mode | None) -> None:
        if mode is None:
            self._failed_to_start = True
        else:
            self._settings.add(mode.settings)
            self._covered_threads.add(threading.get_native_id())
            self._listen()

    def _listen(self) -> None:
        if (started := process.current()) is not None and self._runtime is None:
            self._runtime = started
            started.listen(self._record)

    def _record(self, event: process.Event) -> None:
        source = module = ""
        if event.thread is None:
            self._covered_threads.add(threading.get_native_id())
            source, module = source_line.current(), module_path.current()
        elif event.thread not in self._covered_threads and event.detail == Reason.OUTSIDE.value:
            source = _name_of_thread(event.thread)
            event = dataclasses.replace(event, detail=Reason.OTHER_THREAD.value)
        key = (event.kind, event.op, event.detail, source, module, remedies.for_event(event))
        if key not in self._totals and len(self._totals) >= MAX_ENTRIES:
            key = (event.kind, "", "others", "", "", "")
        totals = self._totals.setdefault(key, [0, 0])
        totals[0] += event.count
        totals[1] += event.bytes

    def _notes(self, entries: list[Entry]) -> list[str]:
        if not self._settings and all(entry.kind == "uncovered" for entry in entries):
            return [f"Nothing was sped up: {self._why_off()}."]
        notes = []
        if not any(entry.kind == "fusion" for entry in entries) and (obstacle := self._why_no_kernels()):
            notes.append(f"No ops were fused: {obstacle}.")
        if not any(map(_is_gain, entries)):
            has_cause = notes or any(entry.remedy for entry in entries)
            reason = "" if has_cause else ": there was nothing to gain from these ops"
            notes.insert(0, f"Nothing was sped up{reason}.")
        return notes

    def _why_off(self) -> str:
        if not flag("EAGERLAYOUT", True):
            return "EAGERLAYOUT=0 switches eagerlayout off"
        if self._failed_to_start:
            return (
                "eagerlayout could not start, most often for want of a C++ compiler; "
                "`python -m eagerlayout doctor` says why"
            )
        return "eagerlayout was not enabled; use `with eagerlayout.enable():` or set EAGERLAYOUT=1"

    def _why_no_kernels(self) -> str | None:
        if self._settings and not any(settings.fusion for settings in self._settings.copy()):
            return "fusion is switched off"
        if torch.cuda.is_initialized() or flag("TRITON_INTERPRET"):
            return None if pool.available() else "Triton is not installed"
        if self._settings and not any(settings.cpu_kernels for settings in self._settings.copy()):
            return "kernels for the CPU are switched off"
        return None if cpp.find() else "kernels for the CPU need a C++ compiler"


def _name_of_thread(native_id: int) -> str:
    """Empty if it has ended."""
    return next((f"thread {each.name}" for each in threading.enumerate() if each.native_id == native_id), "")


def _is_gain(entry: Entry) -> bool:
    return entry.kind in ("fusion", "fold") or (
        entry.kind == "convolution" and "channels_last:" in entry.detail
    )
