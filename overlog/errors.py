"""Compile errors, and the places that they point at."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from elements.errors import Error

_EXCERPT_WIDTH = 160


@dataclass(eq=False)
class File:
    name: str
    text: str


class Position(NamedTuple):
    file: File
    line: int
    column: int

    def __str__(self) -> str:
        return f"{self.file.name}:{self.line}:{self.column}"

    def annotate(self, severity: str, message: str, hint: str | None = None) -> str:
        """The message, then the line with a caret under this position."""
        text = self.file.text.split("\n")[self.line - 1]
        start = max(0, self.column - _EXCERPT_WIDTH + 40)
        excerpt = "".join(c if c.isprintable() or c == "\t" else "?" for c in text[start : start + _EXCERPT_WIDTH])
        indent = "".join(c if c == "\t" else " " for c in excerpt[: self.column - 1 - start])
        lines = [f"{self}: {severity}: {message}", f"    {excerpt}", f"    {indent}^"]
        return "\n".join([*lines, f"    {hint}"] if hint else lines)


class RuleError(Error):
    """A rule file that does not compile."""

    def __init__(self, position: Position | None, message: str, hint: str | None = None) -> None:
        super().__init__(
            position.annotate("error", message, hint) if position else f"{message}. {hint}" if hint else message
        )


def similar(name: str, known: Iterable[str], cutoff: float = 0.7) -> str | None:
    by_lowercase = {other.lower(): other for other in known if other != name}
    matches = difflib.get_close_matches(name.lower(), by_lowercase, 1, cutoff)
    return by_lowercase[matches[0]] if matches else None


def did_you_mean(name: str, known: Iterable[str]) -> str | None:
    match = similar(name, known)
    return match and f"Did you mean {match}?"
