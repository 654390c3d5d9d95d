"""Each table's rows and heat, in all and by node."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from dbops.model.catalog import CATALOG
from p2node._pages.readings import Reading


@dataclass
class Share:
    rows: int = 0  # In all the copies that a node holds.
    led_rows: int = 0
    heat: float = 0.0


@dataclass
class Spread:
    name: str
    placement: str
    fragments: int
    rows: int = 0
    heat: float = 0.0
    is_whole: bool = False  # Whether every fragment was counted, or for a LOCAL table every member.
    shares: dict[str, Share] = field(default_factory=dict)  # By address, for the nodes that answered.


def spreads_of(reading: Reading) -> list[Spread]:
    """By name. The names come from the node's own catalog, so they are there even when no counts are."""
    if not (catalog := reading.catalog):
        return []
    spreads = {t.name: Spread(t.name, t.placement, len(catalog.fragments_of(t))) for t in catalog.schema.published}
    copies: dict[tuple[str, int | str], list[tuple[bool, int, float]]] = defaultdict(list)
    for name, fragment, address, role, rows, heat in reading.rows("p2_replicas") or ():
        if name in spreads:
            share = spreads[name].shares.setdefault(address, Share())
            share.rows += rows
            share.led_rows += rows if role == "leader" else 0
            share.heat += heat
            copies[name, address if fragment is None else fragment].append((role == "leader", rows, heat))
    for (name, _), each in copies.items():
        _, rows, heat = max(each)  # The leader's, or else the fullest copy's.
        spreads[name].rows += rows
        spreads[name].heat += heat
    counted = Counter(name for name, _ in copies)
    for name, spread in spreads.items():
        spread.is_whole = counted[name] >= (spread.fragments or len(catalog.members))
    return [spreads[name] for name in sorted(spreads)]


def total_heat(reading: Reading) -> float:
    """Tables that share a fragment share its heat too, so it counts once."""
    rows = [row for row in reading.rows("p2_replicas") or () if row[3] == "leader" and row[1] != CATALOG]
    return float(sum({(fragment, address): heat for _, fragment, address, _, _, heat in rows}.values()))
