"""The one parse of a statement, for the client and the node alike: text in, a typed statement out.

SQLite judges the grammar, so nothing here fails. Each fact is worked out when it is first asked for, and the words
are cut only if the names leave a doubt. So a statement with megabytes of literals is never cut into words.
"""

import re
from collections import Counter
from enum import Enum, auto
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from dbops.model.caches import cache_if_short
from dbops.model.names import fold
from dbops.syntax.words import Word, find_phrase, first_word, markers_in, names_in, outline_of, split_words


class Kind(Enum):
    EMPTY = auto()
    QUERY = auto()
    WRITE = auto()  # Of rows.
    PRAGMA = auto()
    EXPLAIN = auto()
    DEFINITION = auto()  # It changes the schema, or its grants.
    MAINTENANCE = auto()
    BEGIN = auto()
    COMMIT = auto()
    ROLLBACK = auto()
    SAVEPOINT = auto()  # Also RELEASE and ROLLBACK TO.
    UNSUPPORTED = auto()
    UNKNOWN = auto()  # SQLite will say what is wrong with it.


CONTROL = Kind.BEGIN, Kind.COMMIT, Kind.ROLLBACK, Kind.SAVEPOINT
IN_HEADER = "user_version", "application_id"  # The PRAGMAs whose values are part of the schema.

_KINDS = {
    **{"": Kind.EMPTY, "PRAGMA": Kind.PRAGMA, "EXPLAIN": Kind.EXPLAIN},
    **{"BEGIN": Kind.BEGIN, "COMMIT": Kind.COMMIT, "END": Kind.COMMIT, "ROLLBACK": Kind.ROLLBACK},
    **dict.fromkeys(("SELECT", "VALUES", "WITH"), Kind.QUERY),
    **dict.fromkeys(("INSERT", "UPDATE", "DELETE", "REPLACE"), Kind.WRITE),
    **dict.fromkeys(("CREATE", "DROP", "ALTER", "GRANT", "REVOKE"), Kind.DEFINITION),
    **dict.fromkeys(("SAVEPOINT", "RELEASE"), Kind.SAVEPOINT),
    **dict.fromkeys(("VACUUM", "ANALYZE", "REINDEX"), Kind.MAINTENANCE),
    **dict.fromkeys(("ATTACH", "DETACH"), Kind.UNSUPPORTED),
}
# These patterns are compiled on first use, which a client seldom comes to.
_CONTROL = r"begin( deferred| immediate| exclusive)?( transaction)?( read ?only)?|(commit|end|rollback)( transaction)?"
_CLOCK = r"(?i)'now'|'subsec|\bcurrent_|(date|time|julianday|unixepoch)\s*\(\s*\)|strftime\s*\([^,]*\)"
_SEQUENCE_WRITE = r"""(?i)\w+(\s+or\s+\w+)?(\s+(into|from))?\s*(["`[]?main["`\]]?\.)?["'`[]?sqlite_sequence\b"""
_BOOKKEEPING = (
    r"((delete from|insert into) sqlite_stat[14]|create table if not exists sqlite_(sequence|stat[14]))( |$)"
    r"|(analyze sqlite_(master|schema)|pragma writable_schema = (on|off))$"
)


class Explanation(NamedTuple):
    mode: str  # ANALYZE, WATCH, COLUMNS, or nothing for the plan.
    subject: "Parsed"


class Pragma(NamedTuple):
    database: str | None
    name: str  # Folded.
    argument: str | None


class TableCopy(NamedTuple):
    """CREATE TABLE ... AS."""

    name: str
    may_exist: bool
    placement: str
    query: str


class Parsed:
    def __init__(self, text: str) -> None:
        start, self.verb = first_word(text)  # In capitals.
        self.sql = text[start:]

    @cached_property
    def kind(self) -> Kind:
        if self.verb == "WITH" and any(map(self.has, ("into", "update", "delete"))):
            return Kind.WRITE
        if self.verb == "ROLLBACK" and self.has("to"):
            return Kind.SAVEPOINT
        if (pragma := self.pragma) and pragma.name in IN_HEADER and pragma.argument is not None:
            return Kind.DEFINITION
        return Kind.DEFINITION if self.sets_sequence else _KINDS.get(self.verb, Kind.UNKNOWN)

    @cached_property
    def sets_sequence(self) -> bool:
        """It writes to sqlite_sequence."""
        return _KINDS.get(self.verb) is Kind.WRITE and re.match(_SEQUENCE_WRITE, self.sql) is not None

    @cached_property
    def words(self) -> list[Word]:
        return split_words(self.sql)

    @cached_property
    def mentions(self) -> Counter[str]:
        """How often each keyword, and all that could be a name, occurs. They are folded."""
        return Counter(names_in(self.sql))

    @cached_property
    def _outline(self) -> str:
        return f" {outline_of(self.sql)} "

    def has(self, phrase: str) -> bool:
        """Whether these keywords and signs, in lower case with blanks between them, stand in a row."""
        return all(key in self.mentions for key in phrase.split() if key.isalpha()) and f" {phrase} " in self._outline

    @cached_property
    def may_write(self) -> bool:
        """False only if running it twice is sure to be harmless."""
        if explanation := self.explanation:
            return explanation.mode == "ANALYZE" and explanation.subject.kind is Kind.WRITE
        return self.kind not in (Kind.QUERY, Kind.PRAGMA, Kind.MAINTENANCE)

    @cached_property
    def reads_clock(self) -> bool:
        return re.search(_CLOCK, self.sql) is not None

    def calls(self, function: str) -> bool:
        """Whether it may call the function with this folded name."""
        if function not in self.mentions:
            return False
        tables_follow = "into", "table", "exists", "view", "references", *["on"] * self.creates.endswith("index")
        return function == "regexp" or any(
            fold(word.name) == function and after.key == "(" and before.key not in tables_follow
            for before, word, after in zip(self.words, self.words[1:], self.words[2:], strict=False)
        )

    @cached_property
    def pragma(self) -> Pragma | None:
        words = self.words[1:] if self.verb == "PRAGMA" else []
        is_qualified = len(words) > 2 and words[1].key == "."
        if not words:
            return None
        name, *rest = words[2 * is_qualified :]
        value = "".join(word.name for word in rest[1:] if word.key not in ("+", ")")) if rest else None
        return Pragma(words[0].name if is_qualified else None, fold(name.name), value)

    @cached_property
    def explanation(self) -> Explanation | None:
        if self.kind is not Kind.EXPLAIN:
            return None
        subject, mode = self._rest(), ""
        if subject.verb in ("ANALYZE", "WATCH", "COLUMNS"):
            subject, mode = subject._rest(), subject.verb
        if subject.verb == "QUERY" and subject._rest().verb == "PLAN":
            subject = subject._rest()._rest()
        return Explanation(mode, subject)

    def _rest(self) -> "Parsed":
        return parse(self.sql[len(self.verb) :])

    # Parameters.

    @cached_property
    def markers(self) -> list[tuple[int, str]]:
        """Where each parameter starts, and how it is written."""
        return markers_in(self.sql)

    @cached_property
    def parameter_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(marker[1:] for _, marker in self.markers if marker != "?"))

    # Writes.

    @property
    def counts_rows(self) -> bool:
        """Whether `sqlite3` gives it a `rowcount`."""
        return self.kind is Kind.WRITE and self.verb != "WITH"

    @cached_property
    def on_conflict(self) -> str | None:
        """The word after INSERT OR or UPDATE OR. REPLACE INTO is short for one."""
        for action in "replace", "ignore", "rollback", "abort", "fail":
            if self.has(f"insert or {action}") or self.has(f"update or {action}"):
                return action
        return "replace" if self.has("replace into") else None

    @property
    def resolves_conflicts(self) -> bool:
        """Whether a key that is taken may lead to anything but an error, by this write or this CREATE TABLE."""
        return self.on_conflict in ("replace", "ignore") or self.has("on conflict")

    @property
    def is_upsert(self) -> bool:
        return self.has("do update")

    @property
    def upsert_has_subquery(self) -> bool:
        """For one that names no conflict target."""
        if not self.has("conflict do update"):
            return False
        action = self.words[find_phrase(self.words, "conflict", "do", "update") :]
        return any(word.key == "from" or (word.key == "in" and after.key != "(") for word, after in pairwise(action))

    # Definitions.

    @cached_property
    def creates(self) -> str:
        """Such as table, view, index or unique index. It is empty unless the statement is a CREATE."""
        keys = [word.key for word in self.words[1:3]] if self.verb == "CREATE" else []
        return " ".join(keys if keys == ["unique", "index"] else keys[:1])

    @cached_property
    def table_copy(self) -> TableCopy | None:
        words = self.words if self.creates == "table" else []
        end = next((at for at, word in enumerate(words[:-1]) if word.key == "as" and not word.depth), 0)
        if end < 3:
            return None
        may_exist = [word.key for word in words[2:5]] == ["if", "not", "exists"]
        at = 2 + 3 * may_exist
        at += 2 * (at + 2 < end and words[at + 1].key == ".")
        placement, query = self.sql[words[at].end : words[end].start], self.sql[words[end].end : words[-1].end]
        return TableCopy(words[at].name, may_exist, placement, query)

    # Transactions.

    @cached_property
    def is_plain_control(self) -> bool:
        """It begins or ends a transaction, in a form that is supported."""
        return re.fullmatch(_CONTROL, self._outline.strip(" ;")) is not None

    @property
    def begins_read_only(self) -> bool:
        """For a BEGIN. libSQL spells it as one word."""
        return self.has("read only") or self.has("readonly")

    @property
    def savepoint(self) -> str:
        """The name that a statement of that kind ends with, if SQLite finds nothing wrong with it."""
        return self.words[-1].name

    # The statements in SQLite's dumps that have nothing to act on here.

    @cached_property
    def is_bookkeeping(self) -> bool:
        """It restores SQLite's statistics, or makes way for those or its counters of keys."""
        return bool(re.search("(?i)sqlite_|writable_schema", self.sql) and re.match(_BOOKKEEPING, self._plain()))

    def _plain(self) -> str:
        return " ".join(fold(word.name) for word in split_words(self.sql))


@cache_if_short()
def parse(text: str) -> Parsed:
    return Parsed(text)
