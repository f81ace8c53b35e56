"""Statements that move a program between streams, and capture and replay parts of it."""

from . import statements
from .draft import Unsuitable
from .gpu_machine import WAITS


def switch(draft):
    draft.emit(f"streams.switch({draft.randrange(3)}, {draft.choice(list(WAITS))!r})")


def capture(draft):
    start = len(draft.statements)
    for _ in range(draft.randint(1, 4)):
        statements.add_statement(draft, draft.one_of(statements.compute, statements.layer, statements.write))
    # Constants come from the host.
    body = [each for each in draft.statements[start:] if "data(" not in each]
    if not body or any(each.startswith("del ") for each in body):
        raise Unsuitable
    if draft.emit(f"streams.warm_up({body!r})"):
        forked = draft.randint(1, len(body)) * draft.chance(0.3)
        draft.emit(f"streams.capture({body!r}, {forked})")


def replay(draft):
    statements.add_statement(draft, statements.write)
    draft.emit("streams.replay()")


def any_statement(draft):
    draft.choices((switch, capture, replay), (6, 1, 1))[0](draft)
