"""SQLite's optional soundex(), which APSW's build leaves out. Stored schemas may call it."""

from itertools import dropwhile, groupby
from typing import Any

_DIGITS = dict(zip(b"ABCDEFGHIJKLMNOPQRSTUVWXYZ", "01230120022455012623010202", strict=True))


def soundex(*arguments: Any) -> str:
    (value,) = arguments
    text = (value if isinstance(value, bytes) else str(value or "").encode()).partition(b"\0")[0]
    word = bytes(dropwhile(lambda byte: byte not in _DIGITS, text.upper()))
    if not word:
        return "?000"
    digits = [digit for digit, _ in groupby(_DIGITS.get(byte & 0x5F, "0") if byte & 0x40 else "0" for byte in word)]
    return (chr(word[0]) + "".join(digits[1:]).replace("0", "") + "000")[:4]
