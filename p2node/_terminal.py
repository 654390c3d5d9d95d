"""Text for a terminal. What comes from files and from the network must be harmless there."""

import io
import sys


def printable(text: str) -> str:
    """Escape every control character but newline and tab."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def escape_what_the_locale_lacks() -> None:
    """On stdout, as Python does on stderr."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def pipe_utf8() -> None:
    """For data: a program would take an escape for part of the value."""
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
