"""Writes the program for a seed, and cuts a failing one down."""

from . import patterns, statements
from .draft import Draft
from .machine import Machine

# The variables that select each way of running. "forced" compiles kernels on a GPU, and replays on a CPU.
# "replayed" compiles nothing, and so gets through many more programs on a GPU.
MODES = {
    "default": {"EAGERLAYOUT_FORCE": "0", "TRITON_INTERPRET": "0"},
    "forced": {"EAGERLAYOUT_FORCE": "1", "TRITON_INTERPRET": "0"},
    "replayed": {"EAGERLAYOUT_FORCE": "1", "TRITON_INTERPRET": "0"},
    "interpreted": {"EAGERLAYOUT_FORCE": "1", "TRITON_INTERPRET": "1"},
}
PATTERN_SHARE = 0.08


def generate(seed, device, mode):
    draft = Draft(seed)
    with Machine(device) as machine:
        draft.begin(machine, large=draft.chance(0.9 if mode == "default" else 0.05))
        draft.emit("enter(enable())")
        statements.add_statement(draft, statements.image)
        if draft.chance(0.8):
            statements.add_statement(draft, statements.layer)
        for _ in range(draft.randint(4, 24)):
            statements.add_statement(draft, patterns.any_pattern if draft.chance(PATTERN_SHARE) else None)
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
