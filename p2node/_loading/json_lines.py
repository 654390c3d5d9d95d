"""One JSON object on each line."""

import json
import re
from collections.abc import Iterator
from itertools import chain

from p2node._loading.decoding import Passage
from p2node._loading.json_objects import FAULTS, JsonObjects
from p2node._loading.records import PAUSE, Chunk, Note, shown

_START = re.compile(r'(\s*(#|//|```).*\n)*+\s*(\{\s*("(\\.|[^"\\])*"\s*:|\})|\[\s*\{)')


def is_json_lines(text: str) -> bool:
    return bool(_START.match(text))


class JsonLines(JsonObjects):
    def __init__(self, head: Passage, rest: Iterator[Passage], note: Note) -> None:
        super().__init__(note)
        self._passages = chain([head], rest)

    def chunks(self) -> Iterator[Chunk]:
        for passage in self._passages:
            if not passage.text:
                yield PAUSE
                continue
            for line, text in enumerate(passage.lines(), passage.line):
                try:
                    if (text := text.strip().lstrip("\ufeff")) and (end := self._take(line, text)) < len(text):
                        raise json.JSONDecodeError("", text, end)
                except json.JSONDecodeError as error:
                    self._reject(line, ValueError(f"not JSON at character {error.pos + 1}: {shown(text)}"))
                except FAULTS as fault:
                    self._reject(line, fault)
            yield self._chunk(len(passage.text))
