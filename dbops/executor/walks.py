"""Fetching only a table's first rows in some order: by walking an index, or as the first of each fragment.

A walk locks the fragments of the index that it has come through, and the rows that it has looked at. Nothing beyond
them can change which rows are first.
"""

from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache, partial
from math import inf
from typing import Any, TypeAlias

from dbops.executor import reads, searches
from dbops.executor.covering import row_maker
from dbops.model.catalog import Catalog, Group
from dbops.model.needs import SHARED, Attempt, Fetch, Found, Lock, Read, Sink, Steps
from dbops.model.packing import pack, unpack
from dbops.model.positions import sort_key
from dbops.planner import costs
from dbops.planner.accesses import Access
from dbops.planner.comparisons import Unserved
from dbops.planner.expressions import Expression, as_variable, joined, variables_in, written
from dbops.planner.paths import Path
from dbops.planner.ranges import Edge, Interval, after
from dbops.planner.reach import Place, is_few, lock_keys
from dbops.planner.reader import term_pieces
from dbops.planner.tops import Top
from dbops.storage.changes import Row
from dbops.storage.layout import HIDDEN, column_name, shape_of
from dbops.storage.scans import Scan, table_name
from dbops.syntax.text import Query
from dbops.txn.index_entries import Locator, locator_in

Rows: TypeAlias = dict[tuple[Group, bytes], Row]  # By fragment and key.

_GROWTH = 4  # Of a page, each time that too few of its rows have passed.
_MARGIN = 1.25
_NEGATIVE = b"i\x80"  # Where the negative ones start, of integer keys in entries.


class _Texts:
    """Each row that these give has the access's columns, then its key, and then the values that it is sorted by."""

    def __init__(self, access: Access, top: Top) -> None:
        source, order = top.reach.source, [term.expression for term in top.order]
        names: dict[Any, str] = {each: column_name(at) for each, at in source.places.items()}

        def text(expression: Expression) -> str:
            return written(expression, names.__getitem__)

        key = list(access.table.key or [HIDDEN])
        used = sorted(source.places[each] for each in variables_in(*top.reach.conditions, *order))
        self.shape = shape_of(access.table, list(dict.fromkeys([*access.columns, *key, *used])))
        self.key = slice(len(access.columns), len(access.columns) + len(key))
        variables = [as_variable(subject.expression) for subject in top.subjects]
        # The columns that make up such a row, unless it is sorted by an expression.
        self.columns = (
            [*access.columns, *key, *(source.places[each] for each in variables if each)] if all(variables) else None
        )
        items = [*map(column_name, [*access.columns, *key]), *map(text, order)]
        select = (
            f"SELECT {', '.join(items)} FROM {table_name(0)} WHERE {text(joined('AND', top.reach.conditions)) or 1}"
        )
        sort = ", ".join(text(term_pieces(term)) for term in top.order)
        first, by_key = Query.of(select + f" ORDER BY {sort}" * bool(sort)), Query.of(select)
        # Their last parameters are the number of rows, and the key.
        self.first = first._replace(sql=f"{first.sql} LIMIT ?")
        self.by_key = by_key._replace(sql=f"{by_key.sql} AND {access.key_condition(len(key))}")


_texts_of = lru_cache(maxsize=256)(_Texts)


class _Cursor:
    """One interval of an index, of which what is left shrinks from one end."""

    def __init__(self, path: Path, interval: Interval | None, locators: Sequence[Locator] = ()) -> None:
        self.path, self.rest, self.locators = path, interval, list(locators)
        self.page: list[Row] = []
        self.passed = 0
        self._tie: Edge = ()  # The values of its last entry that bear on the order.
        self._unsure = 0  # How many entries with those values may yet have to give way to others.
        self._done: set[Group] = set()

    def next_group(self, catalog: Catalog) -> Group | None:
        assert self.path.index
        groups = list(searches.spread(catalog, self.path.index, [self.rest])) if self.rest else []
        ahead = [each for each in (groups[::-1] if self.path.is_descending else groups) if each not in self._done]
        self.rest = self.rest if ahead else None
        return ahead[0] if ahead else None

    def leave(self, group: Group) -> None:
        self._done.add(group)

    def pass_over(self, last: Edge) -> None:
        self._keep((), last) if self.path.is_descending else self._keep(after(last), after(()))

    def wind_up(self, count: int) -> None:
        """Once so many rows have passed, only entries that tie with its last can still sort before them."""
        path = self.path
        for entry in self.page if not path.is_sorted else ():
            if (tie := tuple(entry[: path.depth])) != self._tie:
                self._tie, self._unsure = tie, 0
            self._unsure += not (path.sorts_ties and path.is_descending and entry[-2] < _NEGATIVE)
        if self.passed - self._unsure >= count:
            self.rest = None
        elif self.passed >= count:
            low = (*self._tie, _NEGATIVE) if path.sorts_ties and not path.is_descending else self._tie
            self._keep(low, after(self._tie))

    def _keep(self, low: Edge, high: Edge) -> None:
        self.rest = next(iter(self.rest.within(low, high)), None) if self.rest else None


class Walk:
    """For one Top."""

    def __init__(self, attempt: Attempt, access: Access, top: Top, values: Sequence[Any], count: int) -> None:
        self._attempt, self._access, self._top, self._values, self._count = attempt, access, top, values, count
        self._texts = _texts_of(access, top)
        self._rows: Rows = {}
        self._taken_bytes = 0  # Since those were last cut.
        self.found: dict[Group, Found] = {}
        self.holds_locks = True
        self.is_cut = False  # The table may have more rows.

    def rows(self, *, is_last: bool) -> Steps[Rows]:
        """The first `count`, or all if there are fewer. `is_last`: it may be the statement's last read."""
        choice = yield from costs.choose(
            self._attempt, self._top.search, [self._values], self._access.columns, self._count
        )
        if not (choice.route and (yield from self._through_index(choice))):
            self._rows.clear()
            yield from self._at_fragments(is_last)
        return (yield from searches.sized(len(self._rows), self._first))

    def _first(self) -> Rows:
        self.is_cut = len(self._rows) >= self._count
        return self._cut(keeps_ties=self._top.keeps_ties)

    def _cut(self, *, keeps_ties: bool) -> Rows:
        top, start = self._top, self._texts.key.stop
        if len(self._rows) < self._count + (not keeps_ties):
            return self._rows
        terms = [(subject.collation, *term[1:]) for subject, term in zip(top.subjects, top.order, strict=True)]

        def place(pair: tuple[Any, Row]) -> list[bytes]:
            return [sort_key(value, *term) for value, term in zip(pair[1][start:], terms, strict=True)]

        first = sorted(self._rows.items(), key=place)[: self._count]
        return dict(first[: bisect_left(first, place(first[-1]), key=place)] if keeps_ties else first)

    def _keep(self, group: Group, rows: Sequence[Row], cursor: _Cursor | None) -> None:
        key = self._texts.key
        self._rows |= {(group, pack(row[key])): row for row in rows}
        if cursor:
            cursor.passed += len(rows)

    def _read(self, group: Group, place: Place, scan: Scan, is_small: bool, cursor: _Cursor | None = None) -> Read:
        locks = [Lock(key, SHARED) for key in lock_keys(self._access.table, place)]
        return Read(group, locks, scan, partial(self._take, group, cursor), is_small, position=place.position)

    def _take(self, group: Group, cursor: _Cursor | None, batch: bytes) -> None:
        self._keep(group, unpack(batch), cursor)
        self._taken_bytes += len(batch)
        if self._taken_bytes > costs.MAX_HELD_BYTES:  # Wide rows that tie, or the first of many fragments.
            self._rows, self._taken_bytes = self._cut(keeps_ties=False), 0

    def _at_fragments(self, is_last: bool) -> Steps[None]:
        top, texts, catalog = self._top, self._texts, self._attempt.catalog
        scan = Scan([texts.shape], texts.first.sql, [[*texts.first.values(self._values), self._count]])
        places, direction = top.reach.places(catalog, [self._values]), top.direction(self._values)
        groups = [each for each in catalog.fragments_of(self._access.table) if each in places][:: direction or 1]
        wanted = [self._read(each, places[each], scan, top.is_sorted_inside or is_few(places[each])) for each in groups]
        self.found |= yield from reads.until_enough(wanted, self._count if direction else inf, is_last=is_last)
        self.holds_locks = not is_last

    def _through_index(self, choice: costs.Choice) -> Steps[bool]:
        """Returns False if it has given up, since a scan is cheaper."""
        try:
            cursors = [each for path in choice.route for each in self._cursors_of(path)]
        except Unserved:
            return False
        is_direct = all(path.is_sorted and path.is_exact for path in choice.route)
        size, left = self._count, choice.most
        if not is_direct:  # A few entries too many are cheaper than another round.
            size = max(size, min(int(_MARGIN * choice.expected / max(len(cursors), 1)), _GROWTH**2 * size)) + 2
        while cursors:
            if (size := min(size, left // len(cursors))) < 1:
                return False
            yield from self._turn_pages([each for each in cursors if each.rest], size)
            count = sum(len(each.page) for each in cursors)
            if wanted := (yield from searches.sized(count, partial(self._lookups, cursors))):
                self.found |= yield Fetch(wanted, is_last=False)
            yield from searches.sized(count, partial(self._wind_up, cursors))
            cursors = [each for each in cursors if each.rest]
            size, left = max(size * _GROWTH, costs.FEW_ROWS // _GROWTH), left - count
        return True

    def _wind_up(self, cursors: Sequence[_Cursor]) -> None:
        for cursor in cursors:
            cursor.wind_up(self._count)
            cursor.page, cursor.locators = [], []

    def _cursors_of(self, path: Path) -> list[_Cursor]:
        if path.index is None:
            return [_Cursor(path, None, searches.named_by(path, [self._values]))]
        return [_Cursor(path, interval) for interval in path.intervals(self._values)]

    def _turn_pages(self, cursors: Sequence[_Cursor], size: int) -> Steps[None]:
        """Each gets so many entries, or all that it has left."""
        attempt = self._attempt
        while asked := [
            (each, group) for each in cursors if len(each.page) < size and (group := each.next_group(attempt.catalog))
        ]:
            wanted = []
            for cursor, group in asked:
                assert cursor.path.index and cursor.rest
                sink, limit = partial(_extend, cursor.page), size - len(cursor.page)
                wanted.append(
                    searches.entry_read(
                        attempt,
                        cursor.path.index,
                        group,
                        [cursor.rest],
                        sink,
                        limit=limit,
                        is_descending=cursor.path.is_descending,
                    )
                )
            yield Fetch(wanted, is_last=False)
            for cursor, group in asked:
                cursor.leave(group) if len(cursor.page) < size else cursor.pass_over(tuple(cursor.page[-1][:-1]))

    def _lookups(self, cursors: Sequence[_Cursor]) -> list[Read]:
        """Of the rows on these pages. Those that the entries cover are kept at once."""
        catalog, table, texts, wanted = self._attempt.catalog, self._access.table, self._texts, []
        values = texts.by_key.values(self._values)
        for cursor in cursors:
            is_covered = texts.columns and cursor.path.is_exact and cursor.path.covers(texts.columns)
            row_of = row_maker(cursor.path, texts.columns) if texts.columns and is_covered else lambda _: None
            for entry in cursor.page:
                if row := row_of(entry):
                    self._keep(catalog.fragment_at(table, locator_in(entry).position), [row], cursor)
                else:
                    cursor.locators.append(locator_in(entry))
            for group, place in searches.located(catalog, table, cursor.locators).items():
                assert place.prefixes
                scan = Scan([texts.shape], texts.by_key.sql, [[*values, *key] for key in place.prefixes.values()])
                wanted.append(self._read(group, place, scan, is_few(place), cursor))
        return wanted


def _extend(page: list[Row], batch: bytes) -> None:
    page += unpack(batch)


def give(access: Access, rows: Rows, sink: Sink) -> Steps[None]:
    return searches.give((row[: len(access.columns)] for row in rows.values()), len(rows), sink)
