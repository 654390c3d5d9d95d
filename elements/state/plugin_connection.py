"""The store as a plugin's element sees it: a connection that cannot end the node's transaction."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import NoReturn, Self

import apsw

from elements.errors import Refused
from elements.state.dbapi import Connection

_QUOTED_OR_COMMENT = re.compile(r"""'[^']*'|"[^"]*"|`[^`]*`|\[[^]]*]|--[^\n]*|/\*.*?\*/""", re.DOTALL)
# As a conflict clause or in a trigger, ROLLBACK undoes the whole transaction too.
_ENDS_TRANSACTION = re.compile(
    r"^\W*(BEGIN|COMMIT|END|ROLLBACK|SAVEPOINT|RELEASE)\b|\b(?:OR|CONFLICT|RAISE)[\s(]+(ROLLBACK)\b", re.IGNORECASE
)


def _refuse(what: str) -> NoReturn:
    raise Refused(f"an element cannot use {what}: the node commits its writes, and undoes them if it raises")


@lru_cache(256)
def _check(sql: str) -> None:
    if match := _ENDS_TRANSACTION.search(_QUOTED_OR_COMMENT.sub(" ", sql)):
        _refuse((match[1] or match[2]).upper())


class PluginConnection(Connection):
    def __init__(self, native: Callable[[], apsw.Connection], *, writes: bool) -> None:
        super().__init__(native)
        self._writes = writes

    def check(self, sql: str) -> None:
        _check(sql)

    def commit(self) -> None:
        _refuse("commit()")

    def rollback(self) -> None:
        _refuse("rollback()")

    def close(self) -> None:
        _refuse("close()")

    def __enter__(self) -> Self:
        if self._writes:
            self.native().execute("SAVEPOINT block")
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if not self._writes or kind is GeneratorExit:  # An abandoned element's savepoints go with its step.
            return
        if kind:
            self.native().execute("ROLLBACK TO block")
        self.native().execute("RELEASE block")
