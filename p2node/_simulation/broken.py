"""The error that tells of a broken property."""

from collections.abc import Sequence
from typing import NamedTuple

from elements.errors import Error
from elements.program import Property, Reading
from elements.shapes import Shape, show_tuple
from elements.values import Row, brief


class MatchedRow(NamedTuple):
    """A row or an event that matches an atom of a property."""

    node: str
    relation: str  # With #insert or #delete, if the property says so.
    fields: Row
    ever: bool  # If so, it may be gone by now.


class PropertyBroken(Error):
    """A `never` or a `finally never` has a match, or a property cannot be checked, and then `obstacle` says why."""

    def __init__(
        self,
        broken: Property,
        time: float,
        rows: Sequence[Row] = (),
        shapes: dict[str, Shape] | None = None,
        *,
        obstacle: str = "",
    ) -> None:
        self.name, self.kind, self.rule, self.time = broken.name, broken.kind, broken.rule, time
        self.obstacle, self.verdict = obstacle, "cannot be checked" if obstacle else "is broken"
        self.absences = broken.absences if rows else ()
        self.matches = [tuple(map(_matched, broken.atoms, row[2:])) for row in rows]
        self.rows = self.matches[0] if rows else ()
        self.bindings = dict(zip(broken.variables, rows[0][2 + len(broken.atoms) :], strict=True)) if rows else {}
        lines = [f"{self.kind} {self.name} ({self.rule.file}:{self.rule.line}) {self.verdict} at {time:.3f} s:"]
        lines += [f"  {obstacle}"] if obstacle else []
        lines += [f"  {'ever ' * each.ever}{_written(each, shapes or {})}" for each in self.rows]
        if self.bindings:
            lines.append(f"  with {', '.join(f'{name} = {brief(value)}' for name, value in self.bindings.items())}")
        if len(rows) > 1:
            lines.append(f"  That is the first of {len(rows):,} matches.")
        super().__init__("\n".join(lines))


def _matched(atom: Reading, fields: Row) -> MatchedRow:
    change = f"#{atom.change}" if atom.change in ("insert", "delete") else ""
    return MatchedRow(fields[atom.location], atom.relation + change, fields, atom.ever)


def _written(row: MatchedRow, shapes: dict[str, Shape]) -> str:
    name, mark, change = row.relation.partition("#")
    text = show_tuple(name, row.fields, shapes)
    end = min(place for place in (text.find("("), text.find("{")) if place > 0)
    return text[:end] + mark + change + text[end:]
