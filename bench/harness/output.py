"""Results as a JSON file and as text tables."""

import argparse
import json
import os
import platform
from collections.abc import Iterable, Sequence

import torch

from bench.harness.trial import Record

MISSING = "-"
MAX_FAILURES_SHOWN = 5


class Results:
    """The records of one run. The JSON file is valid and up to date after each one."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.records: list[Record] = []
        self._path = args.json
        self._environment = _describe_environment(args.device)
        self._document: Record = {
            "environment": self._environment,
            "settings": {name: value for name, value in vars(args).items() if name != "json"},
            "results": self.records,
        }
        self._write()

    def extend(self, records: Iterable[Record]) -> None:
        for record in records:
            self.records.append(record)
            self._write()

    def note(self, **fields: object) -> None:
        """Adds figures that belong to the run as a whole."""
        self._document.update(fields)
        self._write()

    def finish(self, tables: Iterable[str]) -> int:
        """Prints the failures and the tables, and returns the exit status."""
        failed = [record for record in self.records if "failure" in record]
        print(f"\n{self._environment['device']}, torch {self._environment['torch']}")
        for record in failed[:MAX_FAILURES_SHOWN]:
            case = " ".join(v for k, v in record.items() if isinstance(v, str) and k != "failure")
            print(f"FAILED {case}: {record['failure']}")
        if len(failed) > MAX_FAILURES_SHOWN:
            print(f"FAILED {len(failed) - MAX_FAILURES_SHOWN} more")
        for text in filter(None, tables):
            print(f"\n{text}")
        return 1 if failed else 0

    def _write(self) -> None:
        if self._path is None:
            return
        self._path.parent.mkdir(parents=True, exist_ok=True)
        partial = self._path.with_name(f"{self._path.name}.partial")
        partial.write_text(json.dumps(self._document, indent=1, default=str) + "\n")
        partial.replace(self._path)


def _describe_environment(device: torch.device) -> Record:
    on_gpu = device.type == "cuda"
    cpu = f"{platform.machine()} CPU with {torch.get_num_threads()} threads"
    return {
        "device": torch.cuda.get_device_name() if on_gpu else cpu,
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "torch": torch.__version__,
        "cudnn": torch.backends.cudnn.version() if on_gpu else None,
    }


def table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Aligns the first column left and the rest right. Without rows there is no table."""
    if not rows:
        return ""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [
        "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]).rstrip()
        for first, *rest in (header, *rows)
    ]
    return "\n".join([title, *lines])


def number(value: float | None, spec: str = ".2f") -> str:
    return MISSING if value is None else format(value, spec).replace("e-0", "e-").replace("0e+00", "0")


def numbers(values: Iterable[float | None], spec: str = ".2f") -> str:
    return "/".join(number(value, spec) for value in values)


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator is not None and denominator else None
