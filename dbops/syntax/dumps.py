"""The statements in SQLite's dumps that have nothing to act on here."""

import re

from dbops.model.schema import fold
from dbops.syntax.words import split_words

_SETTING = re.compile(r"pragma (foreign_keys = (off|0|false|no)|defer_foreign_keys = \w+)")
_BOOKKEEPING = re.compile(
    r"(delete from|insert into|create table if not exists) sqlite_(sequence|stat[14])( |$)"
    r"|(analyze sqlite_(master|schema)|pragma writable_schema = (on|off))$"
)
_CLUE = re.compile(r"sqlite_|writable_schema", re.IGNORECASE)


def _plain(sql: str) -> str:
    return " ".join(fold(word.name) for word in split_words(sql))


def is_harmless_setting(sql: str) -> bool:
    """It asks for what is so anyway: foreign keys are not enforced."""
    return bool(_SETTING.fullmatch(_plain(sql)))


def is_bookkeeping(sql: str) -> bool:
    """It restores SQLite's counters of keys or its statistics, or makes way for that."""
    return bool(_CLUE.search(sql) and _BOOKKEEPING.match(_plain(sql)))
