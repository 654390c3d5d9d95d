"""The values that plans are made of. A relation is rows that one SELECT can give at each of a set of sites."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, TypeAlias

from dbops.model.schema import Table
from dbops.planner.expressions import Constant, Expression, Variable, as_variable, subqueries_in
from dbops.planner.reach import Reach
from dbops.planner.tree import Limit, Term

HERE, FRAGMENTS, MEMBERS, HASHED = "here", "fragments", "members", "hashed"
COPY, ROUTE = "copy", "route"

Keys: TypeAlias = tuple[frozenset[Variable | Constant], ...]  # For each column that places a row, all that equals it.


@dataclass(frozen=True)
class Home:
    """A set of sites: the node that was asked, one family's fragments, every member, or some nodes that are borrowed
    for the statement (Bubba's symbolic home).
    """

    kind: str
    size: int = 1
    family: int = 0
    table: Table | None = field(default=None, compare=False)

    @property
    def is_single(self) -> bool:
        return self.kind == HERE or (self.kind == FRAGMENTS and self.size == 1)


GATEWAY = Home(HERE)


@dataclass(eq=False)
class Stored:
    reach: Reach
    rows: float  # Those that pass its filters.
    scanned: float

    @property
    def variables(self) -> Sequence[Variable]:
        return self.reach.source.variables


@dataclass(eq=False)
class Received:
    section: "Section"
    index: tuple[Variable, ...] = ()

    @property
    def variables(self) -> Sequence[Variable]:
        return self.section.variables

    @property
    def rows(self) -> float:
        return self.section.rows

    scanned = rows


@dataclass(eq=False)
class Derived:
    result: "Result"
    variables: Sequence[Variable]  # One for each of its outputs.

    @property
    def rows(self) -> float:
        return self.result.rows

    @property
    def scanned(self) -> float:
        return sum(relation.scanned for relation in self.result.relations)


Part: TypeAlias = Stored | Received | Derived


class Outer(NamedTuple):
    join: str
    part: Part
    on: tuple[Expression, ...]


@dataclass(frozen=True, eq=False)
class Relation:
    home: Home
    parts: tuple[Part, ...] = ()
    conditions: tuple[Expression, ...] = ()
    outer: tuple[Outer, ...] = ()
    keys: Keys = ()  # Empty if nothing is known of where a row lies.
    reaches: tuple[Reach, ...] = ()  # It has no rows in a fragment that one of these does not reach.
    rows: float = 1
    cost: float = 0  # About how many bytes have moved to make it.
    notes: tuple[str, ...] = ()

    @cached_property
    def all_parts(self) -> tuple[Part, ...]:
        return *self.parts, *(each.part for each in self.outer)

    @cached_property
    def variables(self) -> frozenset[Variable]:
        return frozenset([variable for part in self.all_parts for variable in part.variables])

    @cached_property
    def scanned(self) -> float:
        """About how many rows it takes to evaluate."""
        return sum(part.scanned for part in self.all_parts)

    def where(self, conditions: Iterable[Expression], share: float) -> "Relation":
        return replace(self, conditions=(*self.conditions, *conditions), rows=max(self.rows * share, 1))

    def is_whole_for(self, variables: Iterable[Variable | None]) -> bool:
        """Whether rows that agree in these lie together."""
        given = set(variables)
        is_fixed = [any(each in given or isinstance(each, Constant) for each in key) for key in self.keys]
        return self.home.is_single or (bool(is_fixed) and all(is_fixed))


@dataclass(frozen=True, eq=False)
class Block:
    """A SELECT that each site of its relation runs by itself."""

    relation: Relation
    outputs: Sequence[Variable]
    items: Sequence[Expression]
    rows: float
    is_distinct: bool = False
    group: Sequence[Expression] = ()
    having: Sequence[Expression] = ()
    order: Sequence[Term] = ()
    limit: Limit | None = None

    @property
    def relations(self) -> list[Relation]:
        return [self.relation]


@dataclass(frozen=True, eq=False)
class Combination:
    """A set operation that each site runs by itself. Its arms have one home."""

    arms: Sequence[Block]
    operators: Sequence[str]
    outputs: Sequence[Variable]
    rows: float
    order: Sequence[Term] = ()
    limit: Limit | None = None

    @property
    def relations(self) -> list[Relation]:
        return [arm.relation for arm in self.arms]


Result: TypeAlias = Block | Combination


@dataclass(eq=False)
class Section:
    """A result, and where its rows go: to every site of `to`, to the one that `keys` picks, or to the next relay."""

    result: Result
    variables: Sequence[Variable]  # What its outputs are called there.
    to: Home
    how: str
    why: str
    keys: Sequence[Variable] = ()
    merge: Result | None = None  # Makes fewer rows of the same kind from a Received of this section.

    @property
    def home(self) -> Home:
        return self.result.relations[0].home

    @property
    def rows(self) -> float:
        return self.result.rows


def cost_of(result: Result) -> float:
    return sum(relation.cost for relation in result.relations)


def projection(relation: Relation, variables: Sequence[Variable]) -> Block:
    return Block(relation, variables, [(variable,) for variable in variables], relation.rows)


def as_relation(result: Result, variables: Sequence[Variable] | None = None) -> Relation:
    """The result where it is, with its outputs under these names."""
    variables = result.outputs if variables is None else variables
    relation = Relation(result.relations[0].home, (Derived(result, variables),), rows=result.rows, cost=cost_of(result))
    if isinstance(result, Combination):
        return relation
    columns = {name: as_variable(item) for name, item in zip(variables, result.items, strict=True)}
    keys: list[frozenset[Variable | Constant]] = [
        frozenset([*(name for name in columns if columns[name] in key), *(c for c in key if isinstance(c, Constant))])
        for key in result.relation.keys
    ]
    return replace(relation, keys=tuple(keys), reaches=result.relation.reaches)


def blocks_in(result: Result) -> Iterator[Block]:
    """All that one site runs for it."""
    for block in result.arms if isinstance(result, Combination) else [result]:
        yield block
        relation = block.relation
        on = [condition for each in relation.outer for condition in each.on]
        terms = [term.expression for term in block.order]
        for subquery in subqueries_in(*relation.conditions, *on, *block.items, *block.group, *block.having, *terms):
            yield from blocks_in(subquery.query)
        for part in relation.all_parts:
            if isinstance(part, Derived):
                yield from blocks_in(part.result)


def parts_in(result: Result) -> list[Part]:
    return list(dict.fromkeys(part for block in blocks_in(result) for part in block.relation.all_parts))


def inputs_of(result: Result) -> list[Section]:
    return list(dict.fromkeys(part.section for part in parts_in(result) if isinstance(part, Received)))
