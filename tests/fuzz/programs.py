"""Writes the program for a seed, and cuts a failing one down."""

from . import patterns, statements, streams, updates
from .draft import Draft
from .machine import Machine


def _variables(force, interpret=False, cpu_kernels=False):
    switches = {
        "EAGERLAYOUT_FORCE": force,
        "TRITON_INTERPRET": interpret,
        "EAGERLAYOUT_CPU_KERNELS": cpu_kernels,
    }
    return {name: str(int(is_on)) for name, is_on in switches.items()}


# The variables that select each way of running. "forced" compiles kernels on a GPU, and replays on a CPU,
# where "compiled" compiles them too. "replayed" compiles nothing, and so gets through many more programs
# on a GPU.
MODES = {
    "default": _variables(force=False, cpu_kernels=True),
    "forced": _variables(force=True),
    "compiled": _variables(force=True, cpu_kernels=True),
    "replayed": _variables(force=True),
    "interpreted": _variables(force=True, interpret=True),
}
# The shares of a program's steps that are a pattern, a run of updates, or a single statement.
STEPS = {patterns.any_pattern: 0.08, updates.any_update: 0.04, None: 0.88}
STREAM_SHARE = 0.4


def generate(seed, device, mode, mixes_streams=False):
    draft = Draft(seed)
    with Machine(device) as machine:
        draft.begin(machine, large=draft.chance(0.9 if mode == "default" else 0.05))
        draft.emit("enter(enable())")
        statements.add_statement(draft, statements.image)
        if draft.chance(0.8):
            statements.add_statement(draft, statements.layer)
        for _ in range(draft.randint(4, 24)):
            statements.add_statement(draft, *draft.choices(list(STEPS), list(STEPS.values())))
            if mixes_streams and draft.chance(STREAM_SHARE):
                statements.add_statement(draft, streams.any_statement)
        if draft.trains:
            statements.add_statement(draft, statements.backward)
    return draft.statements


def shrink(program, still_fails):
    """Drops runs of statements, then single ones, for as long as the failure stays."""
    length = max(1, len(program) // 2)
    while True:
        before = len(program)
        for end in range(len(program), 0, -length):
            candidate = program[: max(0, end - length)] + program[end:]
            if still_fails(candidate):
                program = candidate
        if length == 1 and len(program) == before:
            return program
        length = max(1, length // 2)
