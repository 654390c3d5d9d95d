"""The terms and the condition of a computed index, with its columns as ids, so that no rename can change them."""

from collections.abc import Sequence
from itertools import groupby

from dbops.model.schema import ROWID_NAMES, Formula, Index, Table, fold, quote
from dbops.syntax import mirrors
from dbops.syntax.words import Word, split_words

_MARK = "_p2_c"  # No user's column starts so.


def computed_index(table: Table, name: str, is_unique: bool, columns: Sequence[tuple[int, str]]) -> Index:
    """`columns` has each term's position in the table, which is negative for an expression, and its collation."""
    words = _marked(table, dict(table.indexes)[name])
    start = next(at for at, word in enumerate(words) if word.key == "(")
    end = next(at for at, word in enumerate(words) if word.key == ")" and not word.depth)
    runs = groupby(words[start + 1 : end], key=lambda word: (word.key, word.depth) == (",", 1))
    listed = [list(run) for is_comma, run in runs if not is_comma]
    terms = [
        (table.columns[at].id,) if at >= 0 else _formula(table, _without_order(own))
        for (at, _), own in zip(columns, listed, strict=True)
    ]
    condition = _formula(table, words[end + 2 :])
    read = sorted({piece for formula in [*terms, condition] for piece in formula if isinstance(piece, int)})
    collations = tuple([collation for _, collation in columns])
    return Index(tuple(read), collations, is_unique, name, terms=tuple(terms), condition=condition)


def _marked(table: Table, sql: str) -> list[Word]:
    """Only SQLite can tell a column from a keyword or a string. Any rename also puts strings in single quotes."""
    named = {fold(word.name) for word in split_words(sql)}
    renames = [
        f"ALTER TABLE {quote(table.name)} RENAME COLUMN {quote(column.name)} TO {_MARK}{column.id}"
        for column in [each for each in table.columns if fold(each.name) in named] or table.columns[:1]
    ]
    with mirrors.database([*mirrors.loose(table, names_node=False), sql, *renames]) as connection:
        return split_words(connection.execute("SELECT sql FROM sqlite_master WHERE type = 'index'").get)


def _without_order(words: list[Word]) -> list[Word]:
    """A last COLLATE stays if it may belong to a comparison."""
    words = words[:-1] if words[-1].key in ("asc", "desc") else words
    outside = [word.key for word in words if word.depth == 1]
    is_collated = outside[-4:-1] == ["(", ")", "collate"] and len(outside) <= 5 and outside[0] != "not"
    return words[:-2] if is_collated else words


def _formula(table: Table, words: Sequence[Word]) -> Formula:
    pieces: list[str | int] = []
    for word in words:
        name = "" if word.text[0] == "'" else fold(word.name)
        if word.key == ".":
            pieces.pop()
        elif name.startswith(_MARK) and name.removeprefix(_MARK).isdecimal():
            pieces.append(int(name.removeprefix(_MARK)))
        elif name in ROWID_NAMES:
            pieces.append(table.columns[table.key[0]].id if table.has_integer_key else ROWID_NAMES[0])
        else:
            pieces.append(word.text)
    return tuple(pieces)
