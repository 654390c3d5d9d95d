"""A JSON array of objects, or objects that span lines, one after another. A record's number stands for its line."""

import codecs
import json
import re
from collections.abc import Generator, Iterator
from itertools import chain

from p2node._loading.decoding import MAX_RECORD_CHARACTERS
from p2node._loading.json_objects import FAULTS, JsonObjects
from p2node._loading.records import PAUSE, Chunk, InputError, Note, Options, shown

# Not [id],[name] or [2024] Sales, with which delimited text may start.
_ARRAY = re.compile(r'\s*\[\s*([{["]|(-?[0-9.]+|null|true|false)\s*,|\]?\s*\Z)')
_OBJECT_OF_LINES = re.compile(r'\s*\{[ \t]*(\r?\n\s*("|\Z)|"[^\n]*[,{[][ \t]*\r?\n(\s*"|[ \t]+\{))')
_SPACE = re.compile(r"[ \t\r\n]*")
_LONGEST_TOKEN = 16  # A fault so near the end of the text may only be a token that is cut in two.
_skip_value = json.JSONDecoder(parse_int=str).raw_decode


def is_json_array(head: bytes, options: Options) -> bool:
    text = head.decode(options.encoding or json.detect_encoding(head), "ignore").lstrip("\ufeff")
    return bool(_ARRAY.match(text) or _OBJECT_OF_LINES.match(text))


class JsonArray(JsonObjects):
    def __init__(self, head: bytes, rest: Iterator[bytes | None], options: Options, note: Note) -> None:
        super().__init__(note)
        self._blocks, self._encoding = chain([head], rest, [b""]), options.encoding or json.detect_encoding(head)
        self._decode = codecs.getincrementaldecoder(self._encoding)().decode
        self._text, self._at, self._is_whole = "", 0, False
        self._count = self._lines_before = 0

    def chunks(self) -> Iterator[Chunk]:
        try:
            while sign := (yield from self._peek()):
                if sign == "[":
                    yield from self._array()
                else:
                    yield from self._value()
        except InputError:
            yield self._chunk(self._at)  # A bad row among these may be the cause.
            raise
        yield self._chunk(self._at)

    def _array(self) -> Iterator[Chunk]:
        self._at += 1
        while (yield from self._peek()) != "]":
            yield from self._value()
            if (sign := (yield from self._peek())) not in (",", "]"):
                raise self._fault(self._at, "a comma or ] is missing")
            self._at += sign == ","
        self._at += 1

    def _peek(self) -> Generator[Chunk, None, str]:
        """The next character that is not white space, or none at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._at = space.end() if space else self._at
            if self._at < len(self._text) or self._is_whole:
                return self._text[self._at : self._at + 1]
            yield from self._read_on()

    def _value(self) -> Iterator[Chunk]:
        self._count += 1
        while True:
            try:
                self._at = self._end_of_value()
                return
            except json.JSONDecodeError as error:
                is_cut = error.pos > len(self._text) - _LONGEST_TOKEN or error.msg.startswith("Unterminated")
                if self._is_whole or not is_cut:
                    raise self._fault(error.pos, error.msg.removesuffix(" at").lower()) from None
            except RecursionError:
                raise InputError(f"record {self._count} is nested too deeply") from None
            if len(self._text) - self._at > MAX_RECORD_CHARACTERS:
                raise InputError(f"record {self._count} is longer than a row can be, 24 MiB")
            yield from self._read_on()

    def _end_of_value(self) -> int:
        try:
            return self._take(self._count, self._text, self._at)
        except json.JSONDecodeError:
            raise
        except FAULTS as fault:
            _, end = _skip_value(self._text, self._at)
            if not self._is_whole and self._text[end : end + 3].strip(".eE+-") == "":  # A number may go on.
                raise json.JSONDecodeError("", self._text, end) from None
            self._reject(self._count, fault)
            return end

    def _read_on(self) -> Iterator[Chunk]:
        """Doubles what is left, so that a long record is not parsed again for each block."""
        if self._records or self._bad_rows:
            yield self._chunk(self._at)
        self._lines_before += self._text.count("\n", 0, self._at)
        parts, self._at = [self._text[self._at :]], 0
        wanted = len(parts[0])
        for block in self._blocks:
            if block is None:
                if len(parts) > 1:
                    self._blocks = chain([None], self._blocks)
                    break
                yield PAUSE
                continue
            try:
                parts.append(self._decode(block, not block))
            except UnicodeError:
                raise InputError(f"the text is not {self._encoding}. Give its --encoding.") from None
            self._is_whole, wanted = not block, wanted - len(parts[-1])
            if wanted < 0:
                break
        self._text = "".join(parts).removeprefix("\ufeff")

    def _fault(self, at: int, problem: str) -> InputError:
        if at >= len(self._text) or problem.startswith("unterminated"):
            return InputError(f"the JSON is cut short, in or after record {self._count}")
        line = self._lines_before + self._text.count("\n", 0, at) + 1
        return InputError(f"line {line}, near record {self._count}, is not JSON: {problem} at {shown(self._text[at:])}")
