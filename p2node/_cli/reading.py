"""The options of commands that read a data file."""

import codecs
from typing import Any

import click

from p2node._cli.options import combined
from p2node._loading.records import Options

_TYPES = "integer", "real", "text"
_CHARACTER_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "none": ""}


def _encoding(name: str) -> str:
    try:
        "".encode(name)
        return codecs.lookup(name).name
    except LookupError:
        raise ValueError(f"{name!r} is not the name of an encoding") from None


def _character(text: str) -> str:
    character = _CHARACTER_NAMES.get(text, text)
    if len(character) > 1 or character in ("\r", "\n"):
        raise ValueError(f"{text!r} is not one character, tab, space or none")
    return character


def _column_type(text: str) -> tuple[str, str]:
    column, _, kind = text.rpartition("=")
    if not column or kind.lower() not in _TYPES:
        raise ValueError(f"{text!r} is not COLUMN=integer, COLUMN=real or COLUMN=text")
    return column, kind.lower()


def names(text: str | None) -> list[str]:
    return [name.strip() for name in text.split(",")] if text else []


reading_options = combined(
    click.option(
        "--type",
        "types",
        metavar="COLUMN=TYPE",
        type=_column_type,
        multiple=True,
        help="integer, real or text. May repeat.",
    ),
    click.option("--null", "nulls", metavar="TEXT", multiple=True, help="A cell that means NULL. May repeat."),
    click.option("--columns", metavar="NAME,...", help="Names for the file's columns, in its order."),
    click.option("--header/--no-header", default=None, help="Whether the first row names the columns."),
    click.option("--skip", metavar="LINES", type=click.IntRange(0), help="How many lines come before the header."),
    click.option("--format", type=click.Choice(["csv", "json", "jsonl"]), help="Of text. csv is for any separator."),
    click.option("--sheet", metavar="NAME", help="The sheet of a workbook, by name or number."),
    click.option("--encoding", metavar="NAME", type=_encoding, help="Such as utf-8, cp1252 or shift-jis."),
    click.option("--separator", metavar="CHARACTER", type=_character, help="Or tab, space, or none for one column."),
    click.option("--quote", metavar="CHARACTER", type=_character, default='"', help='Or none.  [default: "]'),
    click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark."),
    click.option("--pad", is_flag=True, help="Fill short rows with NULL."),
    click.option("--only-cells", is_flag=True, help="Take no column from folders' names or pandas' range index."),
    click.option("--raw", is_flag=True, help="Neither take off nor add an apostrophe before text like a formula."),
    click.option(
        "--from-line", metavar="LINE", type=click.IntRange(1), default=1, help="Leave out the rows before it."
    ),
    click.option("--to-line", metavar="LINE", type=click.IntRange(1), help="Leave out the lines after it."),
)


def as_options(types: tuple[tuple[str, str], ...], nulls: tuple[str, ...], columns: str | None, **rest: Any) -> Options:
    if rest["quote"] and rest["quote"] == rest["separator"]:
        raise click.UsageError("--quote and --separator must differ")
    return Options(types=dict(types), nulls=frozenset(nulls), columns=names(columns), **rest)
