"""The usual case of some operators and functions, as Python that needs no call. Every other case makes the call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from elements.codec import MAX_INTEGER_BITS

if TYPE_CHECKING:
    from elements.code import Code

_FITS = f".bit_length() <= {MAX_INTEGER_BITS}"

# By name and number of arguments: the value, and when it holds. That test begins by evaluating the arguments in order,
# as {A} or within {integers}, which says that all are. From then on they are {a} and {b}.
_SHORTCUTS = {
    ("+", 2): ("{r}", "{integers} and ({r} := {a} + {b})" + _FITS),
    ("-", 2): ("{r}", "{integers} and ({r} := {a} - {b})" + _FITS),
    ("*", 2): ("{r}", "{integers} and ({r} := {a} * {b})" + _FITS),
    ("/", 2): ("{a} // {b}", "{integers} and {a} >= 0 and {b} > 0"),
    ("%", 2): ("{a} % {b}", "{integers} and {a} >= 0 and {b} > 0"),
    ("field", 2): ("{a}[{b}]", "type({A}) is tuple and len({a}) > {b}"),  # An index that is a constant from 0.
    ("f_size", 1): ("len({a})", "type({A}) is tuple"),
    ("f_min", 2): ("({a} if {a} <= {b} else {b})", "{integers}"),
    ("f_max", 2): ("({a} if {a} >= {b} else {b})", "{integers}"),
}


def with_shortcut(code: Code, name: str, arguments: Sequence[str], call: str) -> str:
    """`call` is the source of the general case, with {} for its arguments."""
    shortcut = _SHORTCUTS.get((name, len(arguments)))
    constants = [code.constants[source] for source in arguments if source in code.constants]
    if not shortcut or len(constants) == len(arguments) or any(type(value) is not int for value in constants):
        return call.format(", ".join(arguments))
    held = [source if source.isidentifier() else code.temporary() for source in arguments]
    first = [each if each == source else f"{each} := {source}" for each, source in zip(held, arguments, strict=True)]
    integers = " is ".join([*(f"type({source})" for source in first if source not in code.constants), "int"])
    names = {"a": held[0], "b": held[-1], "A": first[0], "integers": integers, "r": code.temporary()}
    value, test = (part.format_map(names) for part in shortcut)
    return f"({value} if {test} else {call.format(', '.join(held))})"
