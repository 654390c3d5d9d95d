"""Turns strands into one Python function: one of a view, or all those of an event and of the events that follow it."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from elements.code import Code
from elements.program import Program, Role, Strand
from elements.strand.sinks import Enqueue

Chain: TypeAlias = tuple[tuple[Strand, ...], ...]  # The strands of each event.

_MAX_LOOPS = 16  # Python refuses more than 20 nested blocks, and a guarded expression takes up to three.
_MAX_CHAINED_STRANDS = 12


def chain(program: Program, event: str) -> Chain:
    """The event, and then for as long as each derives just one kind of local event, that one."""
    events = {event: tuple(program.event_strands[event])}
    while True:
        sinks = [element for strand in events[event] for element in strand.walk() if type(element) is Enqueue]
        derived = {sink.relation.name for sink in sinks if not sink.relation.serial}
        if len(derived) != 1 or (event := derived.pop()) in events:
            break
        strands = tuple(program.event_strands.get(event, ()))
        if not strands or sum(map(len, [strands, *events.values()])) > _MAX_CHAINED_STRANDS:
            break
        events[event] = strands
    return tuple(events.values())


def generate(*events: Sequence[Strand], is_timed: bool = False) -> tuple[str, Code]:
    """The source of `bind(workspace, clock)`, which returns the function for one node.

    A tuple of the next event that would be first in the queue waits in `first` instead, and its strands follow in line.
    """
    code, body = Code(is_batch=events[0][0].role is not Role.EVENT), []
    for strands, following in zip(events, [*events[1:], None], strict=True):
        code.next_event = following[0].trigger if following else None
        code.line(f"{code.run_counter(strands)} += {'len(rows)' if code.is_batch else 1}")
        if following:
            code.line("first = None")
        _fuse_strands(code, strands, is_timed)
        if following:
            code.line("if first is None: return")
            code.line("row = first")
        body += code.take_lines()
    return code.source({f"fused({'rows, argument' if code.is_batch else 'row'})": body}), code


def _fuse_strands(code: Code, strands: Sequence[Strand], is_timed: bool) -> None:
    if is_timed:
        code.line("then = clock()")
    for strand in strands:
        with code.strand(strand.rule):
            for element in strand.elements:
                element.fuse(code)
        if is_timed:
            code.line(f"now = clock(); {code.workspace('seconds')}[{strand.rule.number:d}] += now - then; then = now")


def fuse(events: Chain, is_timed: bool) -> Callable[..., Any] | None:
    """Their `bind`, or None if one of them nests too deeply for Python and has to run unfused."""
    source, code = generate(*events, is_timed=is_timed)
    return None if code.deepest > _MAX_LOOPS else code.load(source, f"<rule {events[0][0].rule.number}>")
