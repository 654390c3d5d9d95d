"""Puts a statement's arguments in the order of its parameters."""

from typing import Any

from dbops.syntax.statement import Parsed
from dbops.syntax.text import Parameters, numbered
from p2node._libsql.errors import HranaError
from p2node._libsql.requests import EventsBody, Stmt

_MOST_PARAMETERS = 250_000  # The node applies SQLite's own limit.


def parameters_of(parsed: Parsed) -> Parameters:
    return numbered(parsed.markers, _MOST_PARAMETERS)


def bound(parsed: Parsed, given: Stmt | EventsBody) -> list[Any]:
    """A name may lack its prefix, and wins over a position."""
    values = [each.value for each in given.args or ()]
    if not given.named_args:
        return values  # The node counts them.
    names, places = parameters_of(parsed)
    if len(values) > len(names):
        raise _invalid(f"the statement has {len(names)} parameters, and there are {len(values)} arguments")
    by_number = dict(enumerate(values, 1))
    by_name = {each.name: each.value.value for each in given.named_args}
    unused = dict.fromkeys(by_name)
    for number, name in enumerate(names, 1):
        if name and (key := name if name in by_name else name[1:]) in by_name:
            by_number[number] = by_name[key]
            unused.pop(key, None)
    for _, number in places.values():
        if number not in by_number:
            raise _invalid(f"the parameter {names[number - 1] or number} has no argument")
    if unused:
        raise _invalid(f"the statement has no parameter named {next(iter(unused))}")
    return [by_number.get(number) for number in range(1, len(names) + 1)]


def _invalid(message: str) -> HranaError:
    return HranaError(message, "ARGS_INVALID")
