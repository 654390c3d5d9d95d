"""Turns a strand into one Python function."""

from collections.abc import Callable
from typing import Any

from elements.code import Code
from elements.program import Role, Strand

_MAX_LOOPS = 16  # Python refuses more than 20 nested blocks, and a guarded expression takes up to three.


def generate(strand: Strand) -> tuple[str, Code]:
    """The source of `bind(workspace)`, which returns the strand's function for one node."""
    code = Code(strand.rule)
    if strand.role is not Role.EVENT:
        code.loop("row", "rows")
    code.line(f"{code.workspace('runs')}[{strand.rule.number:d}] += 1")
    for element in strand.elements:
        element.fuse(code)
    lines = [
        "def bind(workspace):",
        *(f"    {name} = {source}" for source, name in code.setup.items()),
        f"    def strand({'row' if strand.role is Role.EVENT else 'rows, argument'}):",
        *(f"        {line}" for line in code.lines),
        "    return strand",
    ]
    return "\n".join(lines), code


def fuse(strand: Strand) -> Callable[..., Any] | None:
    """The strand's `bind`, or None if it nests too deeply for Python and has to run unfused."""
    source, code = generate(strand)
    if code.deepest > _MAX_LOOPS:
        return None
    namespace = dict(code.constants)
    exec(compile(source, f"<rule {strand.rule.number}>", "exec"), namespace)
    bind: Callable[..., Any] = namespace["bind"]
    return bind
