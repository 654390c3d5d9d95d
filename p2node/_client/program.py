"""Transaction programs: several statements that travel, and commit, as one."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import msgpack

from dbops.syntax.statement import parse
from p2node._client.parameters import Parameters, check_size, pack_parameters, text_size
from p2node._client.statement import SqlRow, Statement
from p2node._errors import InterfaceError, ProgrammingError

Part: TypeAlias = str | tuple[str, Parameters | Sequence[Parameters]]


class Outcome(NamedTuple):
    """Of one statement."""

    names: tuple[str, ...] | None
    rows: tuple[SqlRow, ...]
    changed: int
    last_key: int | None


class Program(Statement):
    verb = "PROGRAM"

    def __init__(self, parts: Iterable[Part]) -> None:
        if isinstance(parts, str | bytes) or not isinstance(parts, Iterable):
            raise ProgrammingError("a program is a list of statements, each a str or a pair (sql, parameters)")
        packer, texts, packed, size = msgpack.Packer(), [], [], 0
        self._are_many: list[bool] = []
        for number, part in enumerate(parts, 1):
            pair = (part, ()) if isinstance(part, str) else part
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise ProgrammingError(f"statement {number} of the program is not a str or a pair (sql, parameters)")
            sql, parameters = pair
            is_many = _is_many(sql, parameters)
            sets = pack_parameters(sql, parameters if is_many else (parameters,))
            packed.append(packer.pack_array_header(2) + sets + packer.pack(is_many))
            check_size(size := size + text_size(sql) + len(packed[-1]))
            texts.append(sql)
            self._are_many.append(is_many)
        self.sql, self.packed = tuple(texts), b"".join([packer.pack_array_header(len(packed)), *packed])
        self.is_many, self.may_write, self.is_streamed = False, True, False
        self.is_done = not texts
        self.batches = deque()

    def take_outcomes(self) -> list[Outcome]:
        """Once it is done."""
        if self.error:
            raise self.error
        answers: list[SqlRow] = []
        while self.batches:
            answers += self.take_batch()
        try:
            return [
                Outcome(names, tuple(rows), changed, None if is_many else last_key)
                for (names, rows, changed, last_key), is_many in zip(answers, self._are_many, strict=True)
            ]
        except (TypeError, ValueError):
            raise InterfaceError("the node sent a malformed answer to a program") from None


def _is_many(sql: object, parameters: object) -> bool:
    if not isinstance(parameters, list):
        return False
    if not parameters:  # For a statement that takes none, it is the one set.
        return isinstance(sql, str) and parse(sql).may_write and bool(parse(sql).markers)
    return all(isinstance(each, tuple | list | Mapping) for each in parameters)
