"""Completes keywords, tables and columns in the shell."""

import re
from collections.abc import Iterator
from contextlib import suppress

from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document

from elements.errors import Error
from p2node._cli.sql_console import COMMANDS
from p2node._client.sockets import connect

_KEYWORDS = """
    ADD ALL ALTER ANALYZE AND AS ASC BEGIN BETWEEN BLOB BY CASE CAST CHECK COLLATE COLUMN COMMIT CONFLICT CREATE CROSS
    DEFAULT DELETE DESC DISTINCT DO DROP ELSE END EXCEPT EXISTS EXPLAIN FILTER FROM FULL GLOB GRANT GROUP HASH HAVING IF
    IGNORE IN INDEX INNER INSERT INTEGER INTERSECT INTO IS JOIN KEY LEFT LIKE LIMIT LOCAL NOT NOTHING NULL OFFSET ON OR
    ORDER OUTER OVER PARTITION PRIMARY RANGE REAL RECURSIVE RENAME REPLACE REPLICATED RETURNING RIGHT ROLLBACK SELECT
    SET TABLE TEXT THEN TO TRANSACTION UNION UNIQUE UPDATE USING VALUES VIEW WHEN WHERE WINDOW WITH
""".split()  # noqa: SIM905
_SYSTEM_TABLES = "p2_cluster", "p2_nodes", "p2_queries", "p2_replicas", "p2_rules", "sqlite_master"
_BEFORE_TABLE = "FROM", "JOIN", "INTO", "UPDATE", "TABLE", "VIEW", "SCHEMA"
_PATIENCE_S = 3.0


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


class SqlCompleter(Completer):
    """Asks for names only when they are wanted, on a connection of its own, since it runs in another thread."""

    def __init__(self, node: str, timeout_s: float, tls: str | None = None) -> None:
        self._node, self._timeout_s, self._tls = node, min(timeout_s, _PATIENCE_S), tls
        self._known: dict[str | None, list[str]] = {}

    def forget(self) -> None:
        self._known = {}

    def _names(self, table: str | None = None) -> list[str]:
        """Of a table's columns, or of the tables."""
        known = self._known
        if table not in known:
            with suppress(Error), connect(self._node, self._timeout_s, tls=self._tls) as db:
                if table is None:
                    rows = db.execute("SELECT name FROM sqlite_master WHERE type IN ('table', 'view') ORDER BY name")
                    known[table] = [*(name for (name,) in rows), *_SYSTEM_TABLES]
                else:
                    described = db.execute(f"SELECT * FROM {_quoted(table)} LIMIT 0").description
                    known[table] = [column[0] for column in described or ()]
        return known.get(table, [])

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        before = document.text_before_cursor
        if re.fullmatch(r"\s*\.\w*", before):
            typed, candidates = before.lstrip(), [usage.split()[0] for usage in COMMANDS]
        else:
            previous, gap, typed = ("", "", "", *re.split(r"(\W+)", before[-200:]))[-3:]
            candidates = self._candidates(document.text, previous, gap, typed)
        for candidate in dict.fromkeys(candidates):
            if candidate.lstrip('"').lower().startswith(typed.lower()):
                yield Completion(candidate, -len(typed))

    def _candidates(self, text: str, previous: str, gap: str, typed: str) -> list[str]:
        tables, keywords = self._names(), []
        if previous.upper() in _BEFORE_TABLE and gap.isspace():
            names = tables
        else:
            named = [table for table in tables if re.search(rf"(?<!\w){re.escape(table)}(?!\w)", text, re.IGNORECASE)]
            if gap == ".":
                named = [table for table in named if table.lower() == previous.lower()] or named
            names = [column for table in named for column in self._names(table)]
            if gap != ".":
                names += tables
                keywords = [word.lower() if typed.islower() else word for word in _KEYWORDS]
        is_bare = re.compile(r"[^\W\d]\w*").fullmatch
        return [name if is_bare(name) and name.upper() not in _KEYWORDS else _quoted(name) for name in names] + keywords
