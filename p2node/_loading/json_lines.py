"""One JSON object on each line, as columns of values."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any

from p2node._loading.decoding import Passage
from p2node._loading.records import PAUSE, BadRow, Chunk, InputError, shown

_START = re.compile(r'(\s*(#|//|```).*\n)*+\s*(\{\s*("(\\.|[^"\\])*"\s*:|\})|\[\s*\{)')
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def is_json(text: str) -> bool:
    return bool(_START.match(text))


class JsonLines:
    def __init__(self, head: Passage, rest: Iterator[Passage]) -> None:
        start = head.text.lstrip()
        if start.startswith("[") or re.match(r"\{\s*\n", start):
            raise InputError(
                "this is not JSON Lines, which has one whole object on each line. "
                "Convert it: jq -c '.[]' for an array, or jq -c . for objects."
            )
        self._passages = chain([head], rest)
        self._decode = json.JSONDecoder(object_pairs_hook=_object, parse_float=_finite, parse_constant=_constant).decode
        self.headings: list[str] = []  # Grows as keys turn up.
        self.left_out = Counter[str]()

    def chunks(self) -> Iterator[Chunk]:
        for passage in self._passages:
            if not passage.text:
                yield PAUSE
                continue
            records, bad_rows = {}, []
            for line, text in enumerate(passage.lines(), passage.line):
                try:
                    if text := text.strip().lstrip("\ufeff"):
                        records[line] = self._record(text)
                except json.JSONDecodeError as error:
                    bad_rows.append(BadRow(line, f"not JSON at character {error.pos + 1}: {shown(text)}."))
                except UnicodeError:
                    bad_rows.append(BadRow(line, "a \\u escape is only half of a character."))
                except RecursionError:
                    bad_rows.append(BadRow(line, "nested too deeply."))
                except ValueError as error:
                    bad_rows.append(BadRow(line, f"{error}."))
            self.headings = list(dict.fromkeys(chain(self.headings, *records.values())))
            columns = [[record.get(key) for record in records.values()] for key in self.headings]
            yield Chunk(list(records), columns, bad_rows, len(passage.text))

    def _record(self, text: str) -> dict[str, Any]:
        record = self._decode(text)
        if not isinstance(record, dict):
            raise ValueError(f"not a JSON object: {shown(text)}")
        if _SURROGATE.search(text):
            json.dumps(record, ensure_ascii=False).encode()
        return record


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {shown(key)} is repeated")
    return members


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ValueError(f"the number {shown(text)} is too large")
    return number


def _constant(text: str) -> float | None:
    return None if text == "NaN" else float(text)
