"""Probes: which rows of one table a trigger's statement or a foreign key needs, given the values of a changed row.

A probe may ask for more rows than are needed, but never for fewer.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from dbops.model.errors import SqlError
from dbops.model.schema import Index, Schema, Table, fold, quote
from dbops.planner.accesses import Access, whole_rows
from dbops.planner.analysis import Analyst
from dbops.planner.binder import bind
from dbops.planner.expressions import Call, Collate, Constant, Expression, Nest, Variable, joined, variables_in, walk
from dbops.planner.paths import search_for
from dbops.planner.reach import Reach
from dbops.planner.rewrites import filters_of
from dbops.planner.tree import Source
from dbops.storage.layout import HIDDEN
from dbops.syntax.text import with_views
from dbops.syntax.triggers import Outline, Words, has_subquery, text_of

_NUMERIC = "INTEGER", "REAL", "NUMERIC"
_COLLATIONS = "BINARY", "NOCASE", "RTRIM"


class Operand(NamedTuple):
    """A parameter that stands for a column, such as `new.name`. Unlike a parameter, it has a say in comparisons."""

    collation: str
    is_numeric: bool  # It gives the other side numeric affinity.
    rowid_of: int | None = None  # The id of the table whose changed row it is the hidden key of.
    is_text: bool = False  # It gives text affinity to a side that has none.


class Sieve(NamedTuple):
    """A column must equal a parameter, under one of these collations, and perhaps only after a CAST."""

    place: int
    number: int
    collations: tuple[str, ...] = ()  # Other than the column's own.
    cast: str = ""

    @property
    def is_loose(self) -> bool:
        return bool(self.collations or self.cast)


@dataclass(eq=False)
class Probe:
    access: Access
    numbers: tuple[int, ...] = ()  # Of the parameters that narrow it.
    sieves: Sequence[Sieve] = ()
    width: int = 0  # How many parameters it has, before the time.
    is_shared: bool = False  # It does not lead to a change of the rows that it finds.
    index: Index | None = None  # It looks for the holder of values that must be unique in this.

    @property
    def table(self) -> Table:
        return self.access.table


def whole_table(table: Table) -> Probe:
    return Probe(whole_rows(table))


def holder_of(table: Table, index: Index) -> Probe:
    return Probe(whole_rows(table), tuple(range(1, len(index.columns) + 1)), width=len(index.columns), index=index)


def equal_to(table: Table, places: Sequence[int], operands: Sequence[Operand] = ()) -> Probe:
    """The rows in which these columns equal the parameters."""
    source = _source(table)
    conditions: list[Expression] = [(source.variables[at], "=", Constant(f"?{n}")) for n, at in enumerate(places, 1)]
    return _narrowed(source, conditions, dict(enumerate(operands, 1)), len(places))


def sifted(table: Table, sieve: Sieve, count: int) -> Access:
    """The rows that pass for any of so many parameters, in one scan."""
    source = _source(table)
    column, values = source.variables[sieve.place], Nest(joined(",", [(Constant(f"?{n + 1}"),) for n in range(count)]))
    forms: list[Expression] = [(column,), *[(Call("cast", (column, "AS", sieve.cast)),)] * bool(sieve.cast)]
    forms += [(*form, Collate(each)) for form in forms for each in sieve.collations]
    condition = joined("OR", [(*form, "IN", values) for form in forms]) if forms[1:] else (column, "IN", values)
    return replace(whole_rows(table), reaches=[Reach(source, [condition])])


def _source(table: Table) -> Source:
    variables = [Variable(at, each.name, each.affinity, each.collation) for at, each in enumerate(table.columns)]
    return Source(table.name, [fold(each.label) for each in variables], variables, table)


def operand_of(table: Table, place: int) -> Operand:
    """As a foreign key compares its parent's column with the child's."""
    column = table.columns[place]
    return Operand(column.collation, column.affinity in _NUMERIC, is_text=column.affinity == "TEXT")


class Prober:
    """Finds the probes of statements, and notes every name that they mention."""

    def __init__(self, analyst: Analyst, schema: Schema) -> None:
        self._analyst, self._schema = analyst, schema
        self.mentions: set[str] = set()

    def of_statement(self, statement: Outline, operands: Mapping[int, Operand]) -> list[Probe]:
        rest = self._all_mentioned(text_of(statement.rest)) if has_subquery(statement.rest) else []
        return [*self.of_query(statement.query, operands), *rest] if statement.query else rest

    def of_query(self, sql: str, operands: Mapping[int, Operand]) -> list[Probe]:
        mentioned = self._all_mentioned(sql)
        if not mentioned:
            return []
        try:
            statement = self._analyst.analyse(self._schema, sql)
        except SqlError:  # If the fault is not that of the rewording, SQLite finds it when the statement runs.
            return mentioned
        bound, width = statement.derived(bind), len(statement.parameters.names)
        if bound.query is None:
            return mentioned
        uses = [(select, source) for select in bound.selects for source in select.sources if source.table]
        filters = {source: filters_of(select, source) for select, source in uses}
        return [
            _narrowed(source, own, operands, width)
            for source, own in filters.items()
            if not any(_is_changed_row(source, each, operands) for each in own)
        ]

    def _all_mentioned(self, sql: str) -> list[Probe]:
        self.mentions.update(names := with_views(self._schema, sql)[1])
        return [whole_table(table) for table in map(self._schema.table, names) if table]

    def operands_in(self, words: Words, name: str, numbers: dict[str, int]) -> tuple[Words, dict[int, Operand]]:
        """The words of a trigger on this table or view, with a parameter for each `new.x` and `old.x`.

        `numbers` gains the text of each, with its number.
        """
        kept, operands = list(words), {}
        named = [at for at, word in enumerate(words) if word.text[0] != "'" or _key_at(words, at - 1) == "as"]
        if any(fold(words[at].name) in ("new", "old") and _key_at(words, at + 1) != "." for at in named):
            return words, {}  # It may be the alias of a table.
        for at in reversed(range(len(words) - 2)):
            row, column = fold(words[at].name), fold(words[at + 2].name)
            is_column = words[at + 1].key == "." and words[at + 2].kind != "sign"
            if row in ("new", "old") and is_column and _key_at(words, at - 1) != ".":
                number = numbers.setdefault(f"{row}.{quote(column)}", len(numbers) + 1)
                operands[number] = self._operand(name, column)
                kept[at : at + 3] = [words[at]._replace(text=f"?{number}", key="?", kind="parameter")]
        return kept, operands

    def _operand(self, name: str, column: str) -> Operand:
        """In a trigger, only a rowid has an affinity."""
        if table := self._schema.table(name):
            for at, each in enumerate(table.columns):
                if fold(each.name) == column:
                    return Operand(each.collation, table.has_integer_key and table.key == (at,))
            return Operand("BINARY", True, None if table.key else table.id)
        try:
            query = self._analyst.analyse(self._schema, f"SELECT * FROM {quote(name)}").derived(bind).query
        except SqlError:
            query = None
        is_known = query and column in query.names
        return Operand(query.outputs[query.names.index(column)].collation if query and is_known else "UNKNOWN", False)


def _key_at(words: Words, at: int) -> str:
    return words[at].key if 0 <= at < len(words) else ""


def _narrowed(source: Source, conditions: Sequence[Expression], operands: Mapping[int, Operand], width: int) -> Probe:
    """By those conditions which hold for at least the same rows when their operands are plain parameters."""
    assert source.table
    kept = [_with_number(each, operands) for each in conditions if _is_safe(each, operands, width)]
    sieves = [sieve for each in conditions for sieve in _sieve(source, each, operands, width)]
    access = replace(whole_rows(source.table), reaches=[Reach(source, kept)] if kept else [])
    if kept:
        access.search = search_for(access.reaches[0])
    numbers = {number for each in kept for number in _numbers(each)} | {sieve.number for sieve in sieves}
    return Probe(access, tuple(sorted(number for number in numbers if number <= width)), sieves, width)


def _with_number(condition: Expression, operands: Mapping[int, Operand]) -> Expression:
    """A text key also matches the number that it spells, in an untyped column. SQLite seeks both in an index."""
    match condition:
        case (Variable(affinity="BLOB") as variable, "=", Constant() as key):
            if any(operands[number].is_text for number in _numbers(condition) if number in operands):
                return variable, "IN", Nest((key, ",", key, "+", Constant("0")))
    return condition


def _is_changed_row(source: Source, condition: Expression, operands: Mapping[int, Operand]) -> bool:
    """For `rowid = new.rowid` on a table without a key. That row is present, wherever it lies."""
    match condition:
        case (Variable() as variable, "=", Constant(text)) | (Constant(text), "=", Variable() as variable):
            operand = operands.get(int(text[1:])) if text[0] == "?" else None
            assert source.table
            return bool(operand and operand.rowid_of == source.table.id and source.places.get(variable) == HIDDEN)
    return False


def _numbers(condition: Expression) -> list[int]:
    return [int(piece.text[1:]) for piece in walk(condition) if isinstance(piece, Constant) and piece.text[0] == "?"]


def _is_safe(condition: Expression, operands: Mapping[int, Operand], width: int) -> bool:
    numbers, variables = _numbers(condition), variables_in(condition)
    if max(numbers, default=0) > width + 1:  # One of a connection's counts, which a trigger changes as it runs.
        return False
    own = [operands[number] for number in numbers if number in operands]
    if any(operand.is_numeric for operand in own):
        pieces = list(walk(condition))
        are_numbers = all(each.affinity in _NUMERIC for each in variables) and all(each.is_numeric for each in own)
        has_text = any(isinstance(piece, Constant) and piece.text[-1] == "'" for piece in pieces)
        if (
            has_text
            or not are_numbers
            or any(isinstance(piece, Call) or piece in ("||", "->", "->>") for piece in pieces)
        ):
            return False
    collations = {operand.collation for operand in own}
    is_equality = len(condition) == 3 and condition[1] == "="
    return (
        not own
        or len(collations | {each.collation for each in variables}) == 1
        or (is_equality and collations == {"BINARY"})
    )


def _sieve(source: Source, condition: Expression, operands: Mapping[int, Operand], width: int) -> Iterator[Sieve]:
    match condition:
        case (Variable() as variable, "=", Constant(text)) | (Constant(text), "=", Variable() as variable):
            assert source.table
            place = source.variables.index(variable)
            if text[0] == "?" and (number := int(text[1:])) <= width and place < len(source.table.columns):
                collation, is_numeric, _, is_text = operands.get(number, Operand("BINARY", False))
                others = [collation] if collation in _COLLATIONS else _COLLATIONS
                others = [each for each in others if each not in ("BINARY", variable.collation)]
                cast = "NUMERIC" * (is_numeric and variable.affinity not in _NUMERIC)
                yield Sieve(place, number, tuple(others), cast or "TEXT" * (is_text and variable.affinity == "BLOB"))
