"""How CSV tells text from NULL, numbers and blobs. The writer and the reader share this.

As in PostgreSQL's COPY, a cell in quotes is text, and a bare one is whatever it looks like.
"""

import re

from p2node._loading.numbers import INFINITIES, MISSING, parse_number

SEPARATORS = "\t;,|"  # Among equals, the one that is rarer in text wins.
NULL_ROW = "\\N"  # The first cell of a row of NULLs, which would else be a blank row.
QUOTED = "\ud800"  # The reader puts this before a cell that was in quotes. No decoded text has a lone surrogate.
UNGUARDED = "took off the apostrophe before text that looks like a formula or a figure. To keep it, give --raw."
BLOB = re.compile(r"\\x(?:[0-9a-f]{2})*+")
# Apostrophes may come first, so that text which already has one gets another, and the reader can always take one off.
FORMULA = re.compile(r"'*+(?:[\t\r]|\s*+(?![-+][0-9]+(?:\.[0-9]+)?\Z)[-+=@])")
# Its comma needs quotes, so they cannot show that it is text. In a column for numbers, an apostrophe does.
FIGURE = re.compile(r"'*+[-+(\u2212 $€£¥]*+[0-9][0-9.'\u2019\s]*+,[0-9][-+0-9.,eE\s$€£¥%)]*+")
_SYNTAX = re.compile(f'[{SEPARATORS}"\r\n\0\x1a]|^\\s|^\ufeff')
_OPENING = re.compile(r"[#\[{]|sep=", re.IGNORECASE)  # A comment, JSON, or Excel's name of the separator.


def needs_guard(text: str, is_for_numbers: bool = False, raw: bool = False) -> bool:
    if is_for_numbers and FIGURE.fullmatch(text):
        return True
    return not raw and bool(FORMULA.match(text) or (text.startswith("'") and FIGURE.fullmatch(text)))


def is_guarded(text: str, is_for_numbers: bool = False, raw: bool = False) -> bool:
    return text.startswith("'") and needs_guard(text, is_for_numbers, raw)


def heading_needs_quotes(name: str) -> bool:
    return not name or bool(_SYNTAX.search(name) or _OPENING.match(name)) or is_guarded(name)


def needs_quotes(text: str, heading: str) -> bool:
    bare = text.strip()
    if bare in MISSING or bare in INFINITIES or bare == heading or _SYNTAX.search(text):
        return True
    return is_guarded(text) or bool(BLOB.fullmatch(text)) or parse_number(text, ".") is not None


def quoted_cells(before: str) -> re.Pattern[str]:
    """Finds each cell in quotes that starts a line or follows one of these characters, closed or not.

    Its group is all but the opening quote.
    """
    return re.compile(f'"(?<![^{re.escape(before)}\r\n]")((?:[^"]++|"")*+"?)')
