"""Which of a query's items can be joined to which. A set of items is a bit mask."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from dbops.planner.expressions import Expression, Unplannable, Variable, variables_in
from dbops.planner.relations import Relation

_MAX_SEARCHED_ITEMS = 9


class Item(NamedTuple):
    """A source with its candidate plans. Without any, it is one condition that has subqueries."""

    candidates: Sequence[Relation]
    variables: frozenset[Variable]
    join: str = "INNER"
    on: Sequence[Expression] = ()


class JoinGraph:
    def __init__(self, items: Sequence[Item], ties: Iterable[Collection[Variable]]) -> None:
        """Each of `ties` is the variables that some condition relates."""
        self.items = {1 << at: item for at, item in enumerate(items)}
        self.whole = sum(self.items)
        self._owners = {variable: bit for bit, item in self.items.items() for variable in item.variables}
        self._inner = sum(bit for bit, item in self.items.items() if item.join == "INNER")
        self._mentioned = {bit: self.owners(variables_in(*item.on)) for bit, item in self.items.items()}
        self._ties = set(map(self.owners, ties))

    def owners(self, variables: Iterable[Variable]) -> int:
        return sum({self._owners[variable] for variable in variables})

    def members(self, mask: int) -> list[Item]:
        return [item for bit, item in self.items.items() if bit & mask]

    def is_allowed(self, left: int, right: int) -> bool:
        """An outer join or a filter comes by itself, after all that it mentions."""
        return bool(left & self._inner) and not self._mentioned.get(right, 0) & ~(left | right)

    def _are_connected(self, left: int, right: int) -> bool:
        return not right & self._inner or any(tie & left and tie & right for tie in self._ties)

    def splits(self, most: int) -> dict[int, list[tuple[int, int]]]:
        """For each set that needs no cross join, the pairs that make it. Nothing if those are over `most` in all."""
        if len(self.items) > _MAX_SEARCHED_ITEMS:
            return {}
        found: dict[int, list[tuple[int, int]]] = {bit: [] for bit in self.items}
        for mask in range(1, self.whole + 1):
            halves = [(left, right) for left, right in self._halves(mask) if left in found and right in found]
            if pairs := [pair for pair in halves if self.is_allowed(*pair) and self._are_connected(*pair)]:
                found[mask] = pairs
                if (most := most - len(pairs)) < 0:
                    return {}
        return found

    def _halves(self, mask: int) -> Iterator[tuple[int, int]]:
        """Inner joins in only one of their two directions."""
        right = mask
        while right := (right - 1) & mask:
            if right > mask ^ right or not right & self._inner:
                yield mask ^ right, right

    def greedy_order(self) -> list[int]:
        """The smallest source, and then always the smallest item that is connected to those before it."""
        rows = {bit: min((each.rows for each in item.candidates), default=0) for bit, item in self.items.items()}
        waiting = sorted(rows, key=rows.__getitem__)
        order = [next(bit for bit in waiting if bit & self._inner)]
        while (done := sum(order)) != self.whole:
            ready = [bit for bit in waiting if not bit & done and self.is_allowed(done, bit)]
            if not ready:
                raise Unplannable("the order of its joins")
            order.append(next((bit for bit in ready if self._are_connected(done, bit)), ready[0]))
        return order
