"""The usual case of some operators and functions, as Python that needs no call. Every other case makes the call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from elements.codec import MAX_INTEGER_BITS
from elements.values import ID, ID_MASK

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
    ("index", 2): ("{a}[{b}]", "(type({A}), type({B})) == (tuple, int) and 0 <= {b} < len({a})"),
    ("list", 1): ("{a}", "type({A}) is tuple"),
    ("f_size", 1): ("len({a})", "type({A}) is tuple"),
    ("f_min", 2): ("({a} if {a} <= {b} else {b})", "{integers}"),
    ("f_max", 2): ("({a} if {a} >= {b} else {b})", "{integers}"),
}
# The same where one argument is known to be of another type.
_WITH: dict[tuple[object, ...], tuple[str, str]] = {
    ("+", ID): (f"{{new}}({{ID}}, {{a}} + {{b}} & {ID_MASK:d})", "type({A}) is type({B})"),
    ("-", ID): (f"{{new}}({{ID}}, {{a}} - {{b}} & {ID_MASK:d})", "type({A}) is type({B})"),
    ("/", float): ("{r}", "{integers} and {b} and ({r} := {a} / {b}) == {r}"),
}


def with_shortcut(code: Code, name: str, arguments: Sequence[str], call: str) -> str:
    """`call` is the source of the general case, with {} for its arguments."""
    constants = [code.constants[source] for source in arguments if source in code.constants]
    kinds = {type(value) for value in constants} - {int}
    if code.setup.get("workspace.node_id") in arguments:
        kinds.add(ID)
    shortcut = _SHORTCUTS.get((name, len(arguments))) if not kinds else _WITH.get((name, *kinds))
    if not shortcut or len(constants) == len(arguments):
        return call.format(", ".join(arguments))
    held = [source if source.isidentifier() else code.temporary() for source in arguments]
    first = [each if each == source else f"{each} := {source}" for each, source in zip(held, arguments, strict=True)]
    integers = " is ".join([*(f"type({source})" for source in first if source not in code.constants), "int"])
    names = {"a": held[0], "b": held[-1], "A": first[0], "B": first[-1], "integers": integers, "r": code.temporary()}
    if ID in kinds:
        names |= {"ID": code.constant(ID), "new": code.constant(int.__new__)}
    value, test = (part.format_map(names) for part in shortcut)
    return f"({value} if {test} else {call.format(', '.join(held))})"
