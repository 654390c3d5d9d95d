"""Bytes into passages of whole lines."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from p2node._loading.records import InputError, Note

MAX_RECORD_CHARACTERS = 24 * 2**20  # No larger row can be stored.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_UTF8_LETTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}")
# Western text has no such runs of accents, nor these signs inside words. Text in other code pages does.
_NOT_WESTERN = re.compile(r"[^\0-\x7f]{4}|[A-Za-z][ƒ†‡‰Ÿ¢£¤¥¦¨¬¯±³¶¹¼½¾][a-z]")


class Passage(NamedTuple):
    line: int  # The number of its first line.
    text: str  # Empty for a pause in a pipe.

    def lines(self) -> list[str]:
        """With their ends. Unlike `str.splitlines`, only CR and LF end a line."""
        return io.StringIO(self.text, newline="").readlines()


def count_line_ends(text: str) -> int:
    return text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)


def passages(blocks: Iterable[bytes | None], encoding: str | None, note: Note) -> Iterator[Passage]:
    decoder, line, rest = _Decoder(encoding, note), 1, ""
    for block in chain(blocks, [b""]):
        if block is None:
            yield Passage(line, "")
            continue
        text = rest + decoder.decode(block, line + rest.endswith("\r"))
        if line == 1:
            text = text.lstrip("\ufeff")
        if block:
            end = max(text.rfind("\n"), text.rfind("\r", 0, -1)) + 1  # A last CR may be half of a CRLF.
            text, rest = text[:end], text[end:]
        else:
            text = text.removesuffix("\x1a")  # DOS ended files so.
        if text:
            yield Passage(line, text)
            line += count_line_ends(text)
        if len(rest) > MAX_RECORD_CHARACTERS:
            raise InputError(f"line {line} is longer than a row can be, 24 MiB")


def between(whole: Iterable[Passage], first_line: int, last_line: int | None) -> Iterator[Passage]:
    for passage in whole:
        if not passage.text:
            yield passage
            continue
        is_last = last_line is not None and passage.line + count_line_ends(passage.text) > last_line
        if is_last or passage.line < first_line:
            lines = passage.lines()[: last_line + 1 - passage.line if last_line else None]
            passage = Passage(max(first_line, passage.line), "".join(lines[max(first_line - passage.line, 0) :]))
        if passage.text:
            yield passage
        if is_last:
            return


class _Decoder:
    """Without a byte-order mark, the first text that is not ASCII decides, however late it comes."""

    def __init__(self, encoding: str | None, note: Note) -> None:
        self._note, self._is_first, self._is_open, self._is_guess = note, True, encoding is None, False
        self._use(encoding or "utf-8")

    def _use(self, encoding: str) -> None:
        self._encoding, self._decoder = encoding, codecs.getincrementaldecoder(encoding)()

    def decode(self, block: bytes, line: int) -> str:
        if self._is_first and self._is_open and (encoding := _evident_encoding(block)):
            self._use(encoding)
            self._is_open = False
        self._is_first = False
        try:
            text = self._decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            before = error.object[: error.start]
            if self._is_open and not _UTF8_LETTER.search(before):
                return self._fall_back(bytes(error.object), line)
            line += count_line_ends(before.decode(self._encoding, "replace"))
            culprit = error.object[error.start : error.end].hex(" ")
            raise InputError(
                f"line {line}: the bytes {culprit} are not {self._encoding}. Correct them, or give --encoding."
            ) from None
        except UnicodeError as error:
            raise InputError(f"{error}. Give another --encoding.") from None
        self._is_open = self._is_open and text.isascii()
        if (place := text.find("\0")) >= 0:
            line += count_line_ends(text[:place])
            raise InputError(f"line {line} has a NUL byte. If this is text, give its --encoding.")
        if self._is_guess and (odd := _NOT_WESTERN.search(text)):
            raise InputError(
                f"line {line + count_line_ends(text[: odd.start()])} is not UTF-8, and reads as {odd[0]!r} in cp1252. "
                "Give --encoding, such as cp1252, cp1250, cp1251, mac-roman or shift-jis."
            )
        return text

    def _fall_back(self, block: bytes, line: int) -> str:
        self._use("cp1252")
        self._is_open, self._is_guess = False, True
        text = self.decode(block, line)
        if word := re.search(r"\w{0,20}[^\0-\x7f]\w{0,20}", text):
            self._note(f"not UTF-8, so read as cp1252. If {word[0]!r} looks wrong, give --encoding.")
        return text


def _evident_encoding(head: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[:4096:2].count(0), head[1:4096:2].count(0)
    if max(even, odd) > min(len(head), 4096) / 8 and min(even, odd) < max(even, odd) / 4:
        return "utf-16-be" if even > odd else "utf-16-le"
    return None
