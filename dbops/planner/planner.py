"""Plans a query from its tables up. Each step keeps a few candidates, and the one that moves least wins at the end."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from dbops.model.catalog import Catalog
from dbops.model.schema import LOCAL, Table
from dbops.planner.aggregates import Partials
from dbops.planner.eager import Eager, eager_for
from dbops.planner.estimates import OTHER_SHARE
from dbops.planner.exchange import Exchange
from dbops.planner.expressions import (
    Call,
    Constant,
    Expression,
    Nest,
    Variable,
    as_variable,
    collation_of,
    enclosed,
    joined,
    readable,
    variables_in,
)
from dbops.planner.join_graph import Item
from dbops.planner.joins import Joins, cheapest
from dbops.planner.reach import Reach
from dbops.planner.relations import (
    FRAGMENTS,
    GATEWAY,
    HERE,
    MEMBERS,
    Block,
    Combination,
    Home,
    Keys,
    Relation,
    Result,
    as_relation,
    cost_of,
    projection,
)
from dbops.planner.rewrites import filters_of
from dbops.planner.subqueries import Subqueries
from dbops.planner.tree import Compound, Limit, Query, Select, Source

_MANY_GROUPS = 5000  # Fewer partial rows than this are not worth another section.
_HAVING_SHARE = 0.05


def home_of(catalog: Catalog, table: Table) -> Home:
    if table.placement == LOCAL:
        return Home(MEMBERS, len(catalog.members))
    return Home(FRAGMENTS, len(catalog.fragments_of(table)), table.family, table=table)


class Planner:
    def __init__(self, catalog: Catalog, exchange: Exchange) -> None:
        self._catalog, self._exchange, self._estimates = catalog, exchange, exchange.estimates
        self._subqueries = Subqueries(exchange, self)
        self._results: dict[Query, list[Result]] = {}
        self._sources: dict[Source, list[Relation]] = {}

    def ending(self, query: Query) -> Result:
        """What the node that was asked runs."""

        def finished(result: Result) -> Result:
            if result.relations[0].home.kind == HERE:
                return result
            return projection(self._exchange.collect(result, "the result"), result.outputs)

        return min(map(finished, self.results(query)), key=cost_of)

    def results(self, query: Query, wanted: Collection[Variable] | None = None) -> list[Result]:
        """The sites' rows together are the query's. One that has an order is on a single site."""
        if wanted is not None and isinstance(query, Select) and query.is_plain:  # It has no other use.
            kept = [at for at, output in enumerate(query.outputs) if output in wanted] or [0]
            items, outputs = [query.items[at] for at in kept], [query.outputs[at] for at in kept]
            return self._select(replace(query, items=items, outputs=outputs))
        if query not in self._results:
            self._results[query] = self._select(query) if isinstance(query, Select) else [self._compound(query)]
        return self._results[query]

    def joined(
        self, select: Select, where: Sequence[Expression], wanted: Collection[Variable], eager: Eager | None = None
    ) -> list[Relation]:
        """With `eager`, it is the second call. That gives nothing if the source to be grouped would hardly shrink."""
        if not select.sources:
            relation, conditions = self._subqueries.attach(Relation(GATEWAY), where)
            return [relation.where(conditions, 1)]
        used = variables_in(*where, *(each for source in select.sources for each in source.on)).union(wanted)
        items = []
        for source in select.sources:
            filters = filters_of(select, source)
            on = [each for each in source.on if each not in filters]
            if not eager:
                self._sources[source] = self._source(source, filters, used)
            item = Item(self._sources[source], source.own, source.join, on)
            if eager and eager.source is source:
                if not (grouped := eager.grouped(item.candidates)):
                    return []
                item = item._replace(candidates=grouped, variables=grouped[0].variables)
            items.append(item)
            where = [each for each in where if each not in filters or source.join != "INNER"]
        if len(items) == 1 and not where:
            return list(items[0].candidates)
        return Joins(self._exchange, self._subqueries, items, where, wanted).plan()

    def _source(self, source: Source, filters: list[Expression], used: Collection[Variable]) -> list[Relation]:
        if source.query:
            names = dict(zip(source.query.outputs, source.variables, strict=True))
            results = self.results(source.query, [output for output, name in names.items() if name in used])
            for output, name in names.items():
                self._estimates.inherit(name, output)
            relations = [as_relation(result, [names[output] for output in result.outputs]) for result in results]
            return cheapest(relation.where(filters, OTHER_SHARE ** len(filters)) for relation in relations)
        reach = Reach(source, filters)
        stored = self._estimates.stored(reach)
        home = home_of(self._catalog, reach.table)
        leaf = Relation(home, (stored,), tuple(filters), keys=_keys(reach), reaches=(reach,), rows=stored.rows)
        self._exchange.leaves.append(leaf)
        return [leaf]

    def _select(self, select: Select) -> list[Result]:
        relations = self.joined(select, select.where, variables_in(*select.after_where))
        for output, item in zip(select.outputs, select.items, strict=True):
            self._estimates.inherit(output, as_variable(item))
        pairs = [(select, relation) for relation in relations]
        if eager := eager_for(self._exchange, select):
            merging = _merging(select, eager.partials)
            relations = self.joined(select, select.where, variables_in(*merging.after_where), eager)
            pairs += [(merging, relation) for relation in relations]
        whole = self._exchange.preferred(way for pair in pairs for way in self._grouped(*pair))
        return self._exchange.preferred(way for pair in whole for way in self._finished(*pair))

    def _grouped(self, select: Select, relation: Relation) -> Iterator[tuple[str, tuple[Select, Relation]]]:
        """Ways to have all the rows of each group, or of each window, on one site. With the query that is left."""
        exchange = self._exchange
        keys = [variable for variable in map(as_variable, select.group) if variable]
        is_whole = not select.is_grouped or (bool(select.group) and relation.is_whole_for(keys))
        if relation.home.is_single or (is_whole and not select.has_window):
            yield exchange.strategy, (select, relation)
            return
        partials = None
        if select.is_grouped:
            partials = Partials.of(
                exchange, select.group, select.after_where, select.own | relation.variables, relation
            )
        if partials:
            rows, why = partials.first(relation), "partial aggregates"
            select = _merging(select, partials)
        else:
            rows = projection(relation, exchange.columns(relation, variables_in(*select.after_where)))
            why = "a window needs all its rows" if select.has_window else "an aggregate needs all its rows"
        is_many = rows.rows > _MANY_GROUPS and rows.rows > relation.home.size
        if keys and not select.has_window and (is_many or exchange.strategy == "rehash"):
            yield "rehash", (select, exchange.send(rows, exchange.borrowed, f"{why}, in many groups", keys))
        merge = partials.merged if partials and not is_many else None
        yield "tree", (select, exchange.collect(rows, why, merge))

    def _block(self, select: Select, relation: Relation) -> Block:
        expressions = [*select.items, *select.having, *_terms(select), *select.group]
        relation, placed = self._subqueries.attach(relation, expressions)
        select, group = _mapped(select, placed), placed[len(placed) - len(select.group) :]
        rows = relation.rows
        if select.is_grouped:
            rows = self._estimates.groups(variables_in(*group), rows) * (_HAVING_SHARE if select.having else 1)
        if select.is_distinct:
            rows = min(self._estimates.groups(variables_in(*select.items), rows) * relation.home.size, rows)
        block = Block(relation, select.outputs, select.items, max(rows, 1), select.is_distinct, group, select.having)
        return _limited(replace(block, order=select.order), select.limit)

    def _finished(self, select: Select, relation: Relation) -> Iterator[tuple[str, Result]]:
        """DISTINCT, ORDER BY and LIMIT: first at each site, and then where the sites' rows meet."""
        exchange = self._exchange
        is_unique = not select.is_distinct or relation.is_whole_for(map(as_variable, select.items))
        if relation.home.kind == HERE or (is_unique and not select.order and not select.limit):
            yield exchange.strategy, self._block(select, relation)
            return
        items, outputs, order = list(select.items), list(select.outputs), []
        for term in select.order:
            if term.expression not in items:
                items.append(term.expression)
                outputs.append(exchange.bound.variable("the order", None, collation_of(term.expression)))
                exchange.originals[outputs[-1]] = enclosed(term.expression)
            order.append(term._replace(expression=(outputs[items.index(term.expression)],)))
        # Rows that differ only in what they are sorted by would use up the limit.
        can_cut = not select.is_distinct or len(items) == len(select.items)
        limit = self._with_offset(select.limit) if select.limit and can_cut else None
        part = replace(select, items=items, outputs=outputs, order=select.order if can_cut else [], limit=limit)
        first = self._block(part, relation)

        def again(rows: Relation) -> Block:
            return _limited(replace(projection(rows, outputs), is_distinct=select.is_distinct, order=order), limit)

        def last(rows: Relation) -> Block:
            block = replace(projection(rows, select.outputs), is_distinct=select.is_distinct, order=order)
            return _limited(block, select.limit)

        if not is_unique and not limit and (first.rows > _MANY_GROUPS or exchange.strategy == "rehash"):
            spread = exchange.send(first, exchange.borrowed, "many distinct rows", select.outputs)
            yield "rehash", last(exchange.collect(again(spread), "distinct rows") if order or select.limit else spread)
        why = "the rows within the LIMIT" if limit else "distinct rows" if select.is_distinct else "sorted rows"
        is_shrinking = _is_small(select.limit) if limit else select.is_distinct and first.rows <= _MANY_GROUPS
        yield "tree", last(exchange.collect(first, why, again if is_shrinking else None))

    def _compound(self, compound: Compound) -> Result:
        exchange, arms = self._exchange, [min(self.results(arm), key=cost_of) for arm in compound.arms]
        rows = sum(arm.rows for arm in arms)
        is_set = compound.operators[-1] != "UNION ALL"
        blocks = [arm for arm in arms if isinstance(arm, Block)]
        is_in_place = set(compound.operators) == {"UNION ALL"} and len({arm.relation.home for arm in blocks}) == 1
        is_spread = (is_set and rows > _MANY_GROUPS) or exchange.strategy == "rehash"
        for at, block in enumerate(blocks if not is_in_place else ()):
            if any(operator != "UNION ALL" for operator in compound.operators[max(at - 1, 0) :]):
                block = replace(projection(as_relation(block), block.outputs), is_distinct=True)
            why = "an arm of a set operation"
            if is_spread:
                blocks[at] = projection(exchange.send(block, exchange.borrowed, why, block.outputs), block.outputs)
            else:
                blocks[at] = projection(exchange.collect(block, why), block.outputs)
        result: Result = Combination(blocks, compound.operators, compound.outputs, rows)
        if not compound.order and not compound.limit:
            return result
        part = replace(projection(as_relation(result), compound.outputs), order=compound.order)
        if compound.limit:
            result = _limited(part, self._with_offset(compound.limit))
        whole = exchange.collect(result, "the result")
        return _limited(replace(projection(whole, compound.outputs), order=compound.order), compound.limit)

    def _with_offset(self, limit: Limit) -> Limit:
        """The first rows, among which are those that the limit picks."""
        zero = Constant("0")
        count, offset = (Nest((Nest(each), "+", zero)) for each in limit)
        total = Call("min", (count, "+", Call("max", (offset, ",", zero)), ",", Constant(str(2**63 - 1))))
        rows = Call("iif", (count, "<", zero, ",", Constant("-1"), ",", total))
        self._exchange.originals[rows] = enclosed(limit.rows if limit.offset == (zero,) else joined("+", limit))
        return Limit((rows,), (zero,))


def _keys(reach: Reach) -> Keys:
    table, variables = reach.table, reach.source.variables
    if table.placement == LOCAL:
        return tuple([frozenset([node]) for node in variables[len(table.columns) : len(reach.source.names)]])
    pinned = {at: constants for at, constants in reach.pinned.items() if len(constants) == 1}
    return tuple([frozenset([variables[at], *pinned.get(at, ())]) for at in table.partition])


def _terms(select: Select) -> list[Expression]:
    return [term.expression for term in select.order]


def _mapped(select: Select, expressions: Sequence[Expression]) -> Select:
    """With new expressions for its items, HAVING and ORDER BY, in that order."""
    rest = iter(expressions)
    return replace(
        select,
        items=[next(rest) for _ in select.items],
        having=[next(rest) for _ in select.having],
        order=[term._replace(expression=next(rest)) for term in select.order],
    )


def _merging(select: Select, partials: Partials) -> Select:
    """Over partial rows."""
    return _mapped(select, list(map(partials.final, [*select.items, *select.having, *_terms(select)])))


def _limited(block: Block, limit: Limit | None) -> Block:
    return replace(block, limit=limit, rows=min(block.rows, 100 * block.relation.home.size)) if limit else block


def _is_small(limit: Limit | None) -> bool:
    return bool(limit) and all(re.fullmatch("[0-9]{1,4}", readable(each)) for each in limit or ())
