"""Rewrites a trigger for scratch, where a row that is new or has a new key does not have its hash as its rowid.

A rowid becomes the hash, unless it is compared with another of its table: scratch's own then tell rows apart just as
SQLite's do.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise, takewhile

from dbops.model.schema import Schema, Table, View, fold, quote
from dbops.syntax.rowids import hash_of, is_hashed, is_operand, key_names, may_name_rowid, rowid_names
from dbops.syntax.statement import parse
from dbops.syntax.triggers import outline, read_trigger
from dbops.syntax.words import Word

_COMPARISONS = "=", "==", "!=", "<>", "<", "<=", ">", ">=", "is", "in"
_BETWEEN_TERMS = {",", ";", "and", "or", "case", "when", "then", "else", "end", "begin"}
_BETWEEN_TERMS |= {"select", "from", "on", "where", "having", "by", "set", "values", "limit"}


def with_row_hashes(sql: str, table: Table | View) -> str:
    """For `new.rowid` and `old.rowid`. `WHERE rowid = new.rowid` compares the keys, so no other row is fetched."""
    if not (isinstance(table, Table) and is_hashed(table) and may_name_rowid(table, parse(sql).mentions)):
        return sql
    words, names, trigger = parse(sql).words, rowid_names(table), read_trigger(sql)
    is_after = parse(trigger.head).has(f"after {trigger.event.lower()}")
    if trigger.event == "INSERT" and not is_after:  # The row has no rowid yet.
        return sql
    stored = key_names(table, "new." if is_after and trigger.event != "DELETE" else "old.")
    for at in reversed(range(len(words) - 2)):
        row = fold(words[at].name)
        if row in ("new", "old") and words[at + 1].key == "." and fold(words[at + 2].name) in names:
            first, last, text = at, at + 2, hash_of(key_names(table, f"{row}."))
            if _meets_rowid(words, at, table):
                text = sql[words[first].start : words[last].end]
            for start, end in (at - 2, at + 2), (at - 4, at + 2), (at, at + 4), (at, at + 6):
                other = words[start : at - 1] if start < at else words[at + 4 : end + 1]
                if _is_own_rowid(words, start, end, other, table):
                    own = key_names(table, "".join(word.text for word in other[:-1]))
                    first, last, text = start, end, " AND ".join(map(" = ".join, zip(own, stored, strict=True)))
            sql = sql[: words[first].start] + text + sql[words[last].end :]
    return sql


def with_other_hashes(sql: str, subject: Table | View, schema: Schema) -> str:
    """Likewise for the rowids that a trigger does not get from `new` or `old`."""
    return _with_last_hashes(_with_read_hashes(sql, schema), subject, schema)


def with_hashes_in_views(schema: Schema) -> Schema:
    """Likewise for the views that triggers read."""
    views = [view._replace(sql=_with_read_hashes(view.sql, schema)) for view in schema.views]
    return schema if views == list(schema.views) else replace(schema, views=tuple(views))


def _with_read_hashes(sql: str, schema: Schema) -> str:
    for table in filter(None, map(schema.table, sorted(mentions := parse(sql).mentions))):
        if is_hashed(table) and may_name_rowid(table, mentions):
            sql = _with_hashes_of(sql, table)
    return sql


def _with_hashes_of(sql: str, table: Table) -> str:
    words = parse(sql).words
    rowids = [at for at in range(len(words)) if _is_rowid_of(words, at, table)]
    latest = [at for at, word in enumerate(words) if word.key == "last_insert_rowid"]
    compared = set[int]()
    for at in *rowids, *latest:
        if others := {*_compared_with(words, at)} & {*rowids, *latest}:
            compared |= {at, *others}
    for at in reversed(rowids):
        first = at - 2 * (words[at - 1].key == ".")
        if at not in compared and fold(words[first].name) not in ("new", "old") and is_operand(words, first):
            text = hash_of(key_names(table, sql[words[first].start : words[at].start]))
            label = f" AS {words[at].text}" * _is_result_column(words, first, at)
            sql = sql[: words[first].start] + text + label + sql[words[at].end :]
    return sql


def _is_result_column(words: Sequence[Word], first: int, last: int) -> bool:
    level = [word.key for word in words[_opening(words, first) : first] if word.depth == words[first].depth]
    clause = next((key for key in reversed(level) if key in ("select", "from", "set")), None)
    after = words[last + 1].key if last + 1 < len(words) else None
    is_whole = words[first - 1].key in ("select", "distinct", "all", ",") and after in (",", "from")
    return clause == "select" and is_whole


def _with_last_hashes(sql: str, subject: Table | View, schema: Schema) -> str:
    """For a trigger's last_insert_rowid(), where the latest insert was into a table with hashes."""
    if "last_insert_rowid" not in parse(sql).mentions:
        return sql
    words, trigger = parse(sql).words, read_trigger(sql)
    inserts = [(0, schema.table(subject.name))] * parse(trigger.head).has("after insert")
    for statement in trigger.statements:
        if (write := outline(statement)).kind == "INSERT":
            inserts.append((statement[-1].end, schema.table(write.target)))
    numbered = [(end, table) for end, table in inserts if table and rowid_names(table)]
    for at in reversed(range(len(words) - 2)):
        if words[at].key == "last_insert_rowid" and words[at + 1].key == "(":
            table = next((table for end, table in reversed(numbered) if end < words[at].start), None)
            if table and is_hashed(table) and not _meets_rowid(words, at, table):
                row = f"{quote(table.name)} WHERE {rowid_names(table)[0]} = last_insert_rowid()"
                text = f"ifnull((SELECT {hash_of(key_names(table))} FROM {row}), last_insert_rowid())"
                sql = sql[: words[at].start] + text + sql[words[at + 2].end :]
    return sql


def _meets_rowid(words: Sequence[Word], at: int, table: Table) -> bool:
    return any(_is_rowid_of(words, other, table) for other in _compared_with(words, at))


def _compared_with(words: Sequence[Word], at: int) -> list[int]:
    """The places of the words on the other side of the comparison that has this word, if there is one."""
    depth = words[at].depth

    def is_in_term(place: int) -> bool:
        word = words[place]
        return word.depth > depth or (word.depth == depth and word.key not in _BETWEEN_TERMS)

    for side in range(at - 1, -1, -1), range(at + 1, len(words)):
        places = list(takewhile(is_in_term, side))
        for number, place in enumerate(places):
            if words[place].depth == depth and words[place].key in _COMPARISONS:
                return places[number + 1 :]
    start = _opening(words, at)
    is_listed = depth and words[start - 1].key == "in" and words[start + 1].key not in ("select", "with")
    return _compared_with(words, start) if is_listed else []


def _opening(words: Sequence[Word], at: int) -> int:
    """The parenthesis around this word, or else the start of its statement."""
    depth = words[at].depth
    return next((place for place in range(at, 0, -1) if words[place].depth < depth or words[place].key == ";"), 0)


def _is_rowid_of(words: Sequence[Word], at: int, table: Table) -> bool:
    if words[at].text[0] == "'" or fold(words[at].name) not in rowid_names(table):
        return False
    names, name = [fold(word.name) for word in words], fold(table.name)
    if words[at - 1].key != ".":
        return _first_source(words, at) == name
    ends = [place for place, word in enumerate(words) if word.key == ";"]
    own = names[max([0, *(end for end in ends if end < at)]) : min([len(words), *(end for end in ends if end > at)])]
    aliased = pairwise(each for each in own if each != "as")
    return names[at - 2] in ("new", "old", name) or (name, names[at - 2]) in aliased


def _first_source(words: Sequence[Word], at: int) -> str:
    """The first table of the innermost query or write around this word, which is the one that a bare `rowid` names."""
    start, depth = _opening(words, at), words[at].depth
    inside = takewhile(lambda word: word.depth >= depth and word.key != ";", words[start + 1 :])
    source: Sequence[Word] = ()
    level = [word for word in inside if word.depth == depth]
    for place, word in enumerate(level):
        if word.key in ("select", "update", "delete") and word.start < words[at].start:
            source = level[place:]
    keys = [word.key for word in source]
    if keys[:1] == ["update"]:
        return fold(source[3 if keys[1] == "or" else 1].name)
    if "from" in keys:
        first = keys.index("from") + 1
        return fold(source[first + 2 * (keys[first + 1 : first + 2] == ["."])].name)
    return _first_source(words, start) if depth else ""


def _is_own_rowid(words: Sequence[Word], start: int, end: int, other: Sequence[Word], table: Table) -> bool:
    """Whether these words are a whole equality that opens a WHERE on the table alone, and `other` is its rowid."""
    if start < 1 or end + 1 >= len(words) or words[start - 1].key != "where":
        return False
    keys = [fold(word.name) for word in other]
    is_rowid = keys[-1] in rowid_names(table) and keys[:-1] in ([], [fold(table.name), "."])
    is_equality = {"=", "=="} & {word.key for word in words[start : end + 1]}
    if not (is_rowid and is_equality and words[end + 1].key in ("and", "or", ")", ";")):
        return False
    depth = words[start].depth
    at = next(at for at in range(start, 0, -1) if words[at].depth == depth and words[at].key in ("update", "from"))
    at += 3 if words[at + 1].key == "or" else 1
    return fold(words[at].name) == fold(table.name) and (at == start - 2 or words[at + 1].key == "set")
