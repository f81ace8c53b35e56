"""Turns the job benchmark's records into tables."""

from collections.abc import Sequence

from bench.harness.output import MISSING, number, numbers, ratio, table
from bench.harness.trial import GIB, Record
from bench.models.report import NOISY_SPREAD, counter_table


def find(records: Sequence[Record], job: str, variant: str) -> Record:
    return next((record for record in records if (record["job"], record["variant"]) == (job, variant)), {})


def tables(records: Sequence[Record], jobs: Sequence[str], variants: Sequence[str]) -> list[str]:
    """`variants` starts with eager."""
    rows = {job: [find(records, job, variant) for variant in variants] for job in jobs}
    reasons = [
        f"n/a: {record['job']} {record['variant']}: {record['not_applicable']}"
        for record in records
        if "not_applicable" in record
    ]
    return [
        _error_table(rows, variants),
        counter_table((job, find(records, job, "eagerlayout")) for job in jobs),
        "\n".join([_speed_table(rows, variants), *reasons]),
    ]


def _error_table(rows: dict[str, list[Record]], variants: Sequence[str]) -> str:
    return table(
        "Relative error of one step's result. Compiled dropout draws other masks; sampled tokens can differ.",
        ["", *variants[1:]],
        [
            [job, *(number(rival.get("output_error"), ".0e") for rival in rivals)]
            for job, (_, *rivals) in rows.items()
            if rivals
        ],
    )


def _speed_table(rows: dict[str, list[Record]], variants: Sequence[str]) -> str:
    def cells(records: list[Record]) -> list[str]:
        eager, *rivals = records
        return [
            "FAILED" if "failure" in eager else number(eager.get("step_ms")),
            *(_speedup_cell(eager, rival) for rival in rivals),
            numbers((record.get("host_ms") for record in records), ".1f"),
            numbers((record.get("kernel_ms") for record in records), ".1f"),
            number(ratio(eager.get("peak_bytes"), GIB)),
            numbers(ratio(rival.get("peak_bytes"), eager.get("peak_bytes")) for rival in rivals),
            numbers((record.get("first_step_s") for record in records), ".1f"),
        ]

    return table(
        f"Speed-up over eager (~: windows differ by over {NOISY_SPREAD:.0%}). "
        f"Lists are {'/'.join(variants)}.",
        ["", "eager ms", *variants[1:], "host ms", "kernel ms", "GiB", "x eager's", "first step s"],
        [[job, *cells(records)] for job, records in rows.items()],
    )


def _speedup_cell(eager: Record, rival: Record) -> str:
    if "not_applicable" in rival:
        return "n/a"
    if (speedup := ratio(eager.get("step_ms"), rival.get("step_ms"))) is None:
        return "FAILED" if "failure" in rival else MISSING
    noisy = max(eager["step_spread"], rival["step_spread"]) > NOISY_SPREAD
    return ("~" if noisy else "") + number(speedup)
