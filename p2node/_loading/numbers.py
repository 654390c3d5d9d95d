"""Which texts are numbers. A text that would lose something as a number, such as 00420, is not one."""

import math
import re
from collections.abc import Collection
from decimal import Decimal
from typing import TypeAlias

Number: TypeAlias = int | float

MISSING = frozenset({"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", "\\N"})
INFINITIES = {sign + word: float(sign + word) for sign in ("", "-") for word in ("inf", "Inf", "Infinity")}
INTEGERS = range(-(2**63), 2**63)
_EXACT_DIGITS = 15  # A float keeps any number of so many digits.
_PLAIN_INTEGERS = re.compile(r"(?:-?(?:[1-9][0-9]{0,14}|0)\n)*+")
_PLAIN_DECIMALS = re.compile(r"(?:(?=.{1,15}\n)-?(?:[1-9][0-9]*|0)(?:\.[0-9]+)?\n)*+")
_SWAPPED_MARKS = str.maketrans(",.", ".,")
_GROUPING = "[,'\u2019\u00a0\u202f\u2009]"
_NUMBER = re.compile(
    rf"""(?P<sign>[-+\u2212]?)
    (?P<whole> [0-9]*
      | [1-9][0-9]{{0,2}} (?:{_GROUPING}[0-9]{{3}})+
      | [1-9][0-9]{{0,2}} (?:\ [0-9]{{3}})+ (?=\.) )  # Without a fraction, it may be a telephone number.
    (?P<fraction>\.[0-9]+)?
    (?P<exponent>[eE][-+]?[0-9]{{1,3}})?""",
    re.VERBOSE,
)


def parse_number(cell: str, mark: str | None, is_forced: bool = False) -> Number | None:
    """`mark` is the decimal mark. While it is unknown, no text with a point or a comma is a number.

    If the user has forced the column to hold numbers, zeros and excess digits may go.
    """
    if mark is None and ("." in cell or "," in cell):
        return None
    if not (match := _NUMBER.fullmatch((cell.translate(_SWAPPED_MARKS) if mark == "," else cell).strip())):
        return None
    sign, whole, fraction, exponent = match.groups("")
    if not whole.isdigit():
        whole = "".join(filter(str.isdigit, whole))
    if not (whole or fraction) or (not is_forced and _is_code(sign, whole, fraction, exponent)):
        return None
    text = ("" if sign in "+" else "-") + whole + fraction + exponent
    if not fraction and not exponent:
        if len(whole) < 100 and int(text) in INTEGERS:
            return int(text)
        if not is_forced:
            return None
    number = float(text)
    return number if math.isfinite(number) and (is_forced or _is_kept(text, number)) else None


def _is_code(sign: str, whole: str, fraction: str, exponent: str) -> bool:
    """Such as 007, +4930123456 and 2310009E13."""
    if len(whole) > 1 and whole[0] == "0":
        return True
    return not fraction and ((sign == "+" and len(whole) > 6) or (len(whole) > 1 and exponent[1:2].isdigit()))


def _is_kept(text: str, number: float) -> bool:
    if (len(text) <= _EXACT_DIGITS and number) or repr(number) == text:
        return True
    written = Decimal(text)
    return written in (Decimal(repr(number)), Decimal(f"{number:.{len(written.as_tuple().digits) - 1}e}"))


def parse_plain(cells: Collection[str], mark: str | None) -> list[int] | list[float] | None:
    """A shortcut that takes no Python step for each cell. It gives None unless all are short and plainly written."""
    text = "\n".join([*cells, ""])
    if text.count("\n") != len(cells):
        return None
    if _PLAIN_INTEGERS.fullmatch(text):
        return list(map(int, cells))
    if mark == ",":
        text = text.translate(_SWAPPED_MARKS)
    return list(map(float, text.split())) if mark and _PLAIN_DECIMALS.fullmatch(text) else None
