"""Turns a reading into the status page."""

import time
from collections import Counter

from p2node._pages import ring
from p2node._pages.health import health_of, stranded_tables, without_majority
from p2node._pages.members import members_of
from p2node._pages.readings import Reading
from p2node._pages.rendering import busiest, render
from p2node._pages.spread import spreads_of, total_heat

_REFRESH_S = 3
_MOST = {"nodes": 64, "tables": 48, "shares": 12, "rows": 25}  # In a list. The page says how many more there are.


def status_page(reading: Reading) -> str:
    node, members, spreads = reading.node, members_of(reading), spreads_of(reading)
    pointers = ring.pointers_of(node) if node else None
    held: Counter[str] = Counter()
    for spread in spreads:
        held.update({address: share.rows for address, share in spread.shares.items()})
    if len(spreads) > _MOST["tables"]:
        spreads.sort(key=lambda spread: (-round(spread.heat), -spread.rows))
    return render(
        "status",
        reading=reading,
        me=node.identity if node else None,
        health=health_of(reading),
        members=members,
        pointers=pointers,
        layout=ring.lay_out([member.id for member in members]) if pointers else None,
        curve=ring.curve,
        held=held,
        spreads=spreads,
        heat=total_heat(reading),
        stranded=stranded_tables(reading.catalog, without_majority(reading) or set()) if reading.catalog else [],
        rules=busiest(node.counters()) if node else [],
        time=time.strftime("%T %Z"),
        refresh_s=_REFRESH_S,
        most=_MOST,
    )
