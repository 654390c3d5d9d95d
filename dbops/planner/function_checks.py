"""Whether all the nodes that may run a statement have the plugins' functions that it calls."""

from collections.abc import Iterable
from functools import lru_cache

from dbops.model.catalog import Catalog
from dbops.model.errors import SqlError
from dbops.model.needs import Attempt, Refresh, Steps
from dbops.syntax.statement import parse


@lru_cache(maxsize=4)
def uneven(catalog: Catalog) -> frozenset[str]:
    """The functions that only some members have. There are usually none."""
    offers = {frozenset(member.functions) for member in catalog.members.values() if not member.is_dead}
    return frozenset().union(*offers) - frozenset.intersection(*offers) if offers else frozenset()


def require_functions(attempt: Attempt, texts: Iterable[str], *, is_local: bool = False) -> Steps[None]:
    """A member without replicas works only on LOCAL tables, and as a gateway."""
    parsed = [parse(text) for text in texts] if uneven(attempt.catalog) else []

    def faults() -> list[str]:
        members = [each for each in attempt.catalog.members.values() if not each.is_dead]
        members = [each for each in members if each.holds_replicas or is_local or each.address == attempt.address]
        called = [name for name in sorted(uneven(attempt.catalog)) if any(each.calls(name) for each in parsed)]
        lacking = {name: sorted(each.address for each in members if name not in each.functions) for name in called}
        return [f"no such function: {name} on {', '.join(nodes)}" for name, nodes in lacking.items() if nodes]

    if parsed and faults():
        yield Refresh()  # One may have just restarted with the plugin.
        if found := faults():
            raise SqlError(f"{found[0]}; start each with the --plugin that has it", "OperationalError")
