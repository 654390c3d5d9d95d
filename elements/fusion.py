"""Turns strands into one Python function: all those of one event, or one of a view."""

from collections.abc import Callable, Sequence
from typing import Any

from elements.code import Code
from elements.program import Role, Strand

_MAX_LOOPS = 16  # Python refuses more than 20 nested blocks, and a guarded expression takes up to three.


def generate(strands: Sequence[Strand], is_timed: bool = False) -> tuple[str, Code]:
    """The source of `bind(workspace, clock)`, which returns the function for one node."""
    code = Code(is_batch=strands[0].role is not Role.EVENT)
    runs = code.per_node(f"workspace.run_counter({code.constant(tuple([strand.rule.number for strand in strands]))})")
    code.line(f"{runs}[0] += {'len(rows)' if code.is_batch else 1}")
    if is_timed:
        code.line("then = clock()")
    for strand in strands:
        with code.strand(strand.rule):
            for element in strand.elements:
                element.fuse(code)
        if is_timed:
            code.line(f"now = clock(); {code.workspace('seconds')}[{strand.rule.number:d}] += now - then; then = now")
    lines = [
        "def bind(workspace, clock):",
        *(f"    {name} = {source}" for source, name in code.setup.items()),
        f"    def fused({'rows, argument' if code.is_batch else 'row'}):",
        *(f"        {names} = {source}" for source, names in code.shared.items()),
        *(f"        {line}" for line in code.lines),
        "    return fused",
    ]
    return "\n".join(lines), code


def fuse(strands: Sequence[Strand], is_timed: bool) -> Callable[..., Any] | None:
    """Their `bind`, or None if one of them nests too deeply for Python and has to run unfused."""
    source, code = generate(strands, is_timed)
    if code.deepest > _MAX_LOOPS:
        return None
    namespace = dict(code.constants)
    exec(compile(source, f"<rule {strands[0].rule.number}>", "exec"), namespace)
    bind: Callable[..., Any] = namespace["bind"]
    return bind
