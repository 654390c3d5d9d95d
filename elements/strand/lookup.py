"""How a join or an anti-join finds its rows: by key, by a hash index, by an ordered index or by a scan."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from functools import cached_property

from elements.code import Code
from elements.expressions import Bindings, Constant, Expression, MakeList, NodeConstant
from elements.graph import FAILED, Element
from elements.program import Relation
from elements.state.indexes import ORDERED_FROM_ROWS
from elements.strand.match import ROW, Names, fuse_binding, targets
from elements.values import Row


class Skip(Enum):
    """Rows that a lookup pretends are absent, so that one change is not counted through two atoms."""

    NOTHING = "nothing"
    OWN_ROW = "the strand's own row"
    FRESH = "the rows of the last commit"


@dataclass(frozen=True)
class Range:
    """Inclusive bounds on one field. They only narrow the search: the rule's own conditions still follow."""

    position: int
    low: Expression | None
    high: Expression | None
    wraps: bool = False  # A ring interval, which may have low above high.
    nearest: str = ""  # If only the rows closest to the one bound matter: how the field is compared with it.

    @property
    def bounds(self) -> Expression:
        return MakeList((self.low or Constant(None), self.high or Constant(None)))


@dataclass(frozen=True)
class Lookup:
    relation: Relation
    positions: tuple[int, ...]  # Sorted. The table's key, or else the fields of a hash index.
    values: tuple[Expression, ...]
    range: Range | None = None
    skip: Skip = Skip.NOTHING

    @property
    def by_key(self) -> bool:
        return self.positions == self.relation.key

    @cached_property
    def _key(self) -> Expression:
        values = list(self.values)
        if self.by_key and self.relation.key_is_row:
            values.insert(self.relation.location, NodeConstant("LOCALADDRESS"))
        return values[0] if len(values) == 1 else MakeList(tuple(values))

    def find(self, element: Element, bindings: Bindings) -> Iterable[Row] | None:
        """The rows in insertion order, or None after a failure."""
        table = element.workspace.tables[self.relation.name]
        key = element.evaluate(self._key, bindings)
        if key is FAILED:
            return None
        rows: Iterable[Row]
        if self.by_key:
            rows = [table.rows[key]] if key in table.rows else []
        else:
            rows = (table.index(self.positions).get(key, {}) if self.positions else table.rows).values()
            if self.range and len(rows) >= ORDERED_FROM_ROWS:
                try:
                    low, high = self.range.bounds.evaluate(bindings, element.workspace)
                    rows = table.ordered(self.positions, self.range.position).between(key, low, high, self.range.wraps)
                except Exception:
                    pass  # The rule's own condition fails in the same way, and reports it.
        if self.skip is Skip.OWN_ROW:
            return [row for row in rows if row is not bindings[ROW]]
        return [row for row in rows if id(row) not in table.fresh] if self.skip is Skip.FRESH else rows

    def fuse_key(self, code: Code) -> str:
        return code.value(self._key)

    def fuse_test(self, code: Code) -> str:
        """Source that is true if there is any row."""
        return f"({self.fuse_key(code)} in {self._container(code)})" if self._is_keyed else self._container(code)

    def fuse(self, code: Code, key: str, names: Names) -> None:
        """Write what binds these variables to each row in turn."""
        row, container = code.temporary(), self._container(code)
        if self.by_key:
            code.line(f"{row} = {container}.get({key})")
            code.require(f"{row} is not None")
        else:
            rows = (
                f"{container}.get({key}, {code.constant({})}).values()" if self.positions else f"{container}.values()"
            )
            rows = self._fuse_range(code, self.range, rows, key) if self.range else rows
            if self.skip is Skip.NOTHING and any(names):
                code.loop(targets(code, names), rows)
                return
            code.loop(row, rows)
        if self.skip is Skip.OWN_ROW:
            code.require(f"{row} is not row")
        elif self.skip is Skip.FRESH:
            code.require(f"id({row}) not in {code.table(self.relation.name, '.fresh')}")
        fuse_binding(code, names, row)

    @property
    def _is_keyed(self) -> bool:
        return self.by_key or bool(self.positions)

    def _container(self, code: Code) -> str:
        if self.by_key or not self.positions:
            return code.table(self.relation.name, ".rows")
        return code.table(self.relation.name, f".index({code.constant(self.positions)})")

    def _fuse_range(self, code: Code, bounds: Range, all_rows: str, key: str) -> str:
        rows = code.temporary()
        table = f"workspace.tables[{code.constant(self.relation.name)}]"
        index = f"{table}.ordered({code.constant(self.positions)}, {bounds.position:d})"
        code.line(f"{rows} = {all_rows}")
        code.line(f"if len({rows}) >= {ORDERED_FROM_ROWS:d}:")
        code.line(f"    try: {rows} = {index}.between({key}, *{bounds.bounds.source(code)}, {bounds.wraps})")
        code.line("    except Exception: pass")
        if bounds.nearest and not self.positions and (bound := bounds.low or bounds.high):
            ladder = code.table(self.relation.name, f".ladder({bounds.position:d})")
            code.line("else:")
            code.line(f"    try: {rows} = {ladder}.nearest({code.constant(bounds.nearest)}, {bound.source(code)})")
            code.line("    except Exception: pass")
        return rows

    def __str__(self) -> str:
        how = "key" if self.by_key else "index" if self.positions else "scan"
        fields = "".join(
            f" {self.relation.label(position)}={value}"
            for position, value in zip(self.positions, self.values, strict=True)
        )
        return f"by {how}{fields}" + (f", range on {self.relation.label(self.range.position)}" if self.range else "")
