"""Bytes into passages of whole lines."""

import codecs
import io
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from p2node._loading.records import InputError, Note

MAX_RECORD_CHARACTERS = 24 * 2**20  # No larger row can be stored.
_FOREIGN_WORD = re.compile(rb"[\x80-\xff]{4,}")  # A few of them would be lost in a block of ASCII.
_WIDE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]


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


def between(
    whole: Iterable[Passage],
    first_line: int,
    last_line: int | None,
    left_out: Counter[str] | None = None,
    drains: bool = False,
) -> Iterator[Passage]:
    """`left_out` counts the other lines. Unless it `drains`, it reads no further than it must."""
    for passage in whole:
        if not passage.text:
            yield passage
            continue
        is_last = last_line is not None and passage.line + count_line_ends(passage.text) > last_line
        if is_last or passage.line < first_line:
            lines = passage.lines()
            end = max(last_line + 1 - passage.line, 0) if last_line else None
            kept = lines[max(first_line - passage.line, 0) : end]
            if left_out is not None:
                left_out += Counter(line=len(lines) - len(kept))
            passage = Passage(max(first_line, passage.line), "".join(kept))
        if passage.text:
            yield passage
        if is_last and not drains:
            return


class _Decoder:
    """UTF-8, unless the first text that is not ASCII is something else, however late it comes."""

    def __init__(self, encoding: str | None, note: Note) -> None:
        self._note, self._is_open = note, encoding is None
        self._use(encoding or "utf-8")

    def _use(self, encoding: str) -> None:
        self._encoding, self._decoder = encoding, codecs.getincrementaldecoder(encoding)()

    def decode(self, block: bytes, line: int) -> str:
        if self._is_open and line == 1 and b"\0" in block.partition(b"\n")[0]:
            return self._detect(block, line)
        try:
            text = self._decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            before = error.object[: error.start]
            if self._is_open and before.isascii():
                return self._detect(bytes(error.object), line)
            line += count_line_ends(before.decode(self._encoding, "replace"))
            culprit = error.object[error.start : error.end].hex(" ")
            raise InputError(
                f"line {line}: the bytes {culprit} are not {self._encoding}. Correct them, or give --encoding."
            ) from None
        except UnicodeError as error:
            raise InputError(f"{error}. Give another --encoding.") from None
        self._is_open = self._is_open and text.isascii()
        return text

    def _detect(self, block: bytes, line: int) -> str:
        from charset_normalizer import from_bytes

        if b"\0" in block:
            sample, encodings = block[: len(block) // 4 * 4], _WIDE  # Whole characters only.
        else:
            sample, encodings = b" ".join(_FOREIGN_WORD.findall(block)) or block, ["cp1252"]
        # A byte-order mark is proof, however odd the text.
        tolerance = math.inf if block.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else 0.2
        match = from_bytes(sample, cp_isolation=encodings, threshold=tolerance).best()
        if match is None:
            raise InputError(
                "the text is not UTF-8, UTF-16 or cp1252. Give --encoding, such as cp1250, cp1251 or shift-jis."
            )
        self._use(match.encoding)
        self._is_open = False
        text = self.decode(block, line)
        if match.encoding == "cp1252" and (word := re.search(r"\w{0,20}[^\0-\x7f]\w{0,20}", text)):
            self._note(f"not UTF-8, so read as cp1252. If {word[0]!r} looks wrong, give --encoding.")
        return text
