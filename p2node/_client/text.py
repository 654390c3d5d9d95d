"""What a client must know about SQL text."""

from dbops.syntax.scripts import is_complete, split, steps_in
from dbops.syntax.statement import CONTROL, Kind, parse

__all__ = ["has_parameters", "is_complete", "may_write", "parameter_names", "split", "steps_in", "verb_of"]


def verb_of(sql: str) -> str:
    parsed = parse(sql)
    return parsed.kind.name if parsed.kind in (*CONTROL, Kind.WRITE) and not parsed.is_to_savepoint else ""


def may_write(sql: str) -> bool:
    return parse(sql).may_write


def parameter_names(sql: str) -> tuple[str, ...]:
    return parse(sql).parameter_names


def has_parameters(sql: str) -> bool:
    return bool(parse(sql).markers)
