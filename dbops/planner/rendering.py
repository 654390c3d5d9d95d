"""Writes a result as the SQL that one site runs."""

from collections.abc import Sequence

from dbops.planner.estimates import Estimates
from dbops.planner.expressions import Expression, Subquery, Variable, joined, links_between, ordered, written
from dbops.planner.nesting import nesting_order
from dbops.planner.reader import term_pieces
from dbops.planner.relations import (
    Block,
    Combination,
    Derived,
    Outer,
    Part,
    Received,
    Relation,
    Result,
    Section,
    Stored,
)
from dbops.storage.layout import Shape, shape_of
from dbops.storage.scans import Input, table_name
from dbops.syntax.text import Query

_MAX_REPEATED = 4000  # Characters. A chain of FULL joins would double its text at each.


class Rendering:
    def __init__(self, result: Result, slots: dict[Section, int], estimates: Estimates) -> None:
        """`slots` numbers the sections that it receives from."""
        self._slots, self._estimates = slots, estimates
        self._used: set[Variable] = set()
        self._stored: list[Stored] = []
        self._indexes: dict[Section, dict[tuple[Variable, ...], None]] = {}
        self.query = Query.of(self._result(result, result.outputs))
        self.shapes = [self._shape(stored) for stored in self._stored]
        self.inputs = [self._input(section, list(indexes)) for section, indexes in self._indexes.items()]

    def _shape(self, stored: Stored) -> Shape:
        used = {at: variable.name for variable, at in stored.reach.source.places.items() if variable in self._used}
        return shape_of(stored.reach.table, list(used) or [0], list(used.values()) or [stored.variables[0].name])

    def _input(self, section: Section, indexes: list[tuple[Variable, ...]]) -> Input:
        name = f"_p2_input_{self._slots[section]}"
        columns = [f"{each.name} {each.affinity or 'BLOB'} COLLATE {each.collation}" for each in section.variables]
        setup = [f"CREATE TEMP TABLE {name} ({', '.join(columns)})"]
        setup += [f"CREATE INDEX {name}_{at} ON {name} ({_names(key)})" for at, key in enumerate(indexes) if key]
        return Input(self._slots[section], setup, f"INSERT INTO {name} VALUES ({', '.join('?' * len(columns))})", name)

    def _name(self, piece: Variable | Subquery) -> str:
        if isinstance(piece, Subquery):
            return f"({self._result(piece.query, None)})"
        self._used.add(piece)
        return piece.name

    def _text(self, expression: Expression) -> str:
        return written(expression, self._name)

    def _result(self, result: Result, names: Sequence[Variable] | None) -> str:
        if isinstance(result, Combination):
            names = names or result.outputs
            arms = [f"SELECT {_columns(names)} FROM ({self._result(arm, names)})" for arm in result.arms]
            return " ".join([text for pair in zip(["", *result.operators], arms, strict=True) for text in pair])[1:]
        return self._block(result, names)

    def _block(self, block: Block, names: Sequence[Variable] | None) -> str:
        aliases = [f" AS {name.name}" for name in names] if names else [""] * len(block.items)
        items = ", ".join(self._text(item) + alias for item, alias in zip(block.items, aliases, strict=True))
        sql = f"SELECT {'DISTINCT ' * block.is_distinct}{items}{self._relation(block.relation)}"
        if block.group:
            sql += f" GROUP BY {', '.join(map(self._text, block.group))}"
        if block.having:
            sql += f" HAVING {self._text(joined('AND', block.having))}"
        if block.order:
            sql += f" ORDER BY {', '.join(self._text(term_pieces(term)) for term in block.order)}"
        if block.limit:
            sql += f" LIMIT {self._text(block.limit.rows)} OFFSET {self._text(block.limit.offset)}"
        return sql

    def _relation(self, relation: Relation) -> str:
        parts, conditions = nesting_order(relation, self._estimates)
        tables = " CROSS JOIN ".join(map(self._part, parts))
        for outer in relation.outer:
            is_pair = len(parts) == 1 and outer is relation.outer[0]
            tables = self._outer(tables, outer, parts[0].variables if is_pair else ())
        sql = f" FROM {tables}" if tables else ""
        return sql + (f" WHERE {self._text(joined('AND', conditions))}" if conditions else "")

    def _outer(self, left: str, outer: Outer, variables: Sequence[Variable]) -> str:
        """SQLite builds an index of its own only for a LEFT join. `variables` are the left's, if that is one part."""
        join, part, on = outer
        links = links_between(on, frozenset(variables), frozenset(part.variables)) if join != "LEFT" else []
        if links and isinstance(part, Received) and all(variable.affinity for variable in part.variables):
            part, links = Received(part.section, ordered({link.right for link in links})), []
        if any(variable.collation == "RTRIM" for variable in [*variables, *part.variables]):
            links = []  # In SQLite 3.40, an automatic index tells 'a' from 'a ' even then.
        right, condition = self._part(part), self._text(joined("AND", on)) or "1"
        mirrored = f"{right} LEFT JOIN {left} ON {condition}"
        if links and join == "RIGHT":
            return mirrored
        if links and len(left) + len(right) < _MAX_REPEATED:
            columns = ", ".join(map(self._name, [*variables, *part.variables]))
            unmatched = f"SELECT {columns} FROM {mirrored} WHERE {links[0].left.name} IS NULL"
            return f"(SELECT {columns} FROM {left} LEFT JOIN {right} ON {condition} UNION ALL {unmatched})"
        return f"{left} {join} JOIN {right} ON {condition}"

    def _part(self, part: Part) -> str:
        if isinstance(part, Derived):
            return f"({self._result(part.result, part.variables)})"
        if isinstance(part, Received):
            self._indexes.setdefault(part.section, {})[part.index] = None
            name = f"_p2_input_{self._slots[part.section]}"
            if all(variable.affinity for variable in part.variables):
                return name
            return f"(SELECT {_columns(part.variables)} FROM {name})"
        if part not in self._stored:
            self._stored.append(part)
        return table_name(self._stored.index(part))


def _columns(variables: Sequence[Variable]) -> str:
    """A plus takes a column's affinity away, and keeps its collation."""
    return ", ".join(f"{'' if each.affinity else '+'}{each.name} AS {each.name}" for each in variables)


def _names(variables: Sequence[Variable]) -> str:
    return ", ".join(variable.name for variable in variables)
