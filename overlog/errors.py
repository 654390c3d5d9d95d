"""Compile errors, and the places that they point at."""

from dataclasses import dataclass
from typing import NamedTuple

from elements.errors import Error

_EXCERPT_WIDTH = 160


@dataclass(eq=False)
class File:
    name: str
    text: str
    is_bundled: bool = False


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
