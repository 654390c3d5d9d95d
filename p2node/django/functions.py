"""The plugin that gives a node Django's SQL functions: the very ones that Django adds to a `sqlite3` connection."""

from collections.abc import Callable
from typing import Any

import apsw
from django.db.backends.sqlite3._functions import register

import p2node

NAMES: set[str] = set()
_BUILT_IN = "regexp", "sign"


class _Registry:
    """Stands in for the connection."""

    execute = apsw.Connection(":memory:").execute  # Django asks what SQLite was compiled with.

    def create_function(self, name: str, count: int, function: Callable[..., Any], deterministic: bool = False) -> None:
        if name.lower() not in _BUILT_IN:
            NAMES.add(name.lower())
            p2node.sql_function(function, name=name, arguments=count, deterministic=deterministic)

    def create_aggregate(self, name: str, count: int, aggregate: type) -> None:
        self.create_function(name, count, aggregate, deterministic=True)


register(_Registry())
