"""A reading in Prometheus's text format. What is not known is left out, never given as 0."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from elements.runtime.node import Node
from p2node._pages.health import health_of, without_majority
from p2node._pages.readings import Reading
from p2node._pages.spread import spreads_of

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})
_RULE_COUNTERS = {
    "runs": "How often the rules of a file ran on this node.",
    "derived": "Tuples that they derived.",
    "failed": "How often they failed.",
    "seconds": "The time that they took.",
}


def _family(name: str, about: str, samples: float | Mapping[tuple[str, ...], float], *labels: str) -> str:
    lines = [f"# HELP {name} {about}", f"# TYPE {name} {'counter' if name.endswith('_total') else 'gauge'}"]
    for values, number in samples.items() if isinstance(samples, Mapping) else [((), samples)]:
        pairs = ",".join(f'{label}="{value.translate(_ESCAPES)}"' for label, value in zip(labels, values, strict=True))
        lines.append(f"{name}{f'{{{pairs}}}' if pairs else ''} {round(number, 6)}")
    return "\n".join(lines) + "\n"


def _own(reading: Reading) -> Iterator[str]:
    yield _family("p2node_healthy", "1 if /health answers 200.", int(health_of(reading).can_serve))
    yield _family("p2node_clients", "Clients connected to this node.", reading.clients)
    yield _family("process_cpu_seconds_total", "This node's processor time.", time.process_time())


def _rules(node: Node) -> Iterator[str]:
    counters = node.counters()
    for kind, about in _RULE_COUNTERS.items():
        sums: dict[tuple[str, ...], float] = defaultdict(int)
        for each in counters:
            sums[each.rule.file,] += getattr(each, kind)
        yield _family(f"p2node_rule_{kind}_total", about, sums, "file")


def _cluster(reading: Reading) -> Iterator[str]:
    ages: dict[tuple[str, ...], float] = {(t,): a.age_s for t, a in reading.answers.items() if a.rows is not None}
    yield _family("p2node_reading_age_seconds", "How long ago a system table was read.", ages, "source")
    if (rows := reading.rows("p2_nodes")) is not None:
        states = Counter(state for _, _, state in rows)
        yield _family("p2node_nodes", "Members.", {(s,): states[s] for s in ("live", "silent", "dead")}, "state")
    if (lost := without_majority(reading)) is not None:
        yield _family("p2node_fragments_without_majority", "Fragments that cannot serve, the catalog too.", len(lost))
    if rows := reading.rows("p2_cluster"):
        yield _family("p2node_settled", "1 if every copy is in place and up to date.", rows[0][0])
    for name, about in ("moves", "Moves under way."), ("queries", "Running statements."), ("streams", "Streams."):
        if (rows := reading.rows(f"p2_{name}")) is not None:
            yield _family(f"p2node_{name}", about, len(rows))


def _tables(reading: Reading) -> Iterator[str]:
    spreads = spreads_of(reading)
    yield _family("p2node_table_fragments", "A table's fragments.", {(s.name,): s.fragments for s in spreads}, "table")
    counted = [spread for spread in spreads if spread.is_whole]
    yield _family("p2node_table_rows", "Its rows.", {(s.name,): s.rows for s in counted}, "table")
    yield _family("p2node_table_heat", "Its requests per second.", {(s.name,): s.heat for s in counted}, "table")
    shares = [((spread.name, address), share) for spread in spreads for address, share in spread.shares.items()]
    by = "table", "node"
    yield _family("p2node_replica_rows", "Its rows in one node's copies.", {k: s.rows for k, s in shares}, *by)
    yield _family("p2node_replica_heat", "Its requests per second there.", {k: s.heat for k, s in shares}, *by)


def metrics_text(reading: Reading) -> str:
    families = [*_own(reading), *(_rules(reading.node) if reading.node else ())]
    if reading.catalog:
        families += [*_cluster(reading), *_tables(reading)]
    return "".join(families)
