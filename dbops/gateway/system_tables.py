"""The tables that describe the cluster, made from the catalog and from what every node reports."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import apsw

from dbops.cluster.placer import families
from dbops.gateway.sessions import Transactions
from dbops.model.catalog import CATALOG, OWN_ROWS, Catalog, Fragment
from dbops.model.requests import REQUESTS
from dbops.model.schema import LOCAL, Table, View
from dbops.planner.statistics import RESAMPLE, Statistics
from dbops.storage import layout
from dbops.storage.usage import Usage
from dbops.syntax.table_options import clause_of
from dbops.watches import listing
from elements.functions import f_tostr
from elements.registry import element
from elements.runtime.stages import Context
from elements.values import ID, Fact, Row
from elements.version import VERSION

_SUMMARY_CHARACTERS = 1000


class _Report(NamedTuple):
    """What one node says of itself."""

    node_id: ID
    address: str
    held: Row  # [G, Voters, Learners]
    led: Row  # [G, Term, Id, IsCaughtUp], for each replica of each group that it leads.
    to_balance: int  # How many tables the balancer is not done with, if it runs here.
    moves: Row  # [Family, Move]
    details: Row  # Rows that only this node can make.


@element
def Report(context: Context, event: Fact) -> Iterator[Row]:
    """report(@N, Ticket, [Table, ToBalance, Moves], Held, Led, Notes, Statements, Progress)
    -> answer(@N, Ticket, [Report])
    """
    node, ticket, (table, to_balance, moves), held, led, notes, statements, progress = event.fields
    report = _Report(context.node_id, node, held, led, to_balance, moves, notes[0] if notes else ())
    usage = context.shared(Usage)
    heat = {group: usage[group].reads.at(context.now) + usage[group].writes.at(context.now) for group, _, _ in held}

    def count_rows(snapshot: apsw.Connection) -> Iterator[Row]:
        counts = [(group, heat[group], list(layout.count_rows(snapshot, group).items())) for group in heat]
        yield node, ticket, [report._replace(details=tuple(counts))]

    if table == "p2_replicas":
        context.background(count_rows)
        return
    if table == "p2_queries":
        phases = {txn: (phase, count) for txn, phase, count in progress}
        details: list[Row] = []
        for txn, client, request in statements:
            about = node, f_tostr(client), _summary(context, txn, request), context.now - txn[2][0], txn[3] + 1
            details.append((*about, *phases.get(txn, (None, None))))
        report = report._replace(details=tuple(details))
    elif table in ("p2_streams", "_p2_parents"):
        report = report._replace(details=tuple(listing.report(context, table)))
    elif table == "p2_nodes":
        report = report._replace(details=(VERSION, *(report.details or [None])))
    elif table == "p2_rules":
        details = [(node, rule.label, rule.file, rule.line, *counts) for rule, *counts in context.counters()]
        report = report._replace(details=tuple(details))
    elif table.startswith(RESAMPLE):
        context.shared(Statistics).forget([int(each) for each in table.split()[1:]])
    yield node, ticket, [report]


def _summary(context: Context, txn: Row, request: Fact) -> str:
    if transaction := context.shared(Transactions).get(txn[:3]):
        request = Fact("db::transaction", (transaction.latest,))
    text = REQUESTS[request.name].summary(*request.fields)
    return text[:_SUMMARY_CHARACTERS].encode(errors="replace").decode()  # A transaction outlives a refused text.


class _Cluster:
    """The catalog, and the reports of the live nodes."""

    def __init__(self, catalog: Catalog, reports: Sequence[Row]) -> None:
        self.catalog, self.schema = catalog, catalog.schema
        # Those of an open transaction's new tables are its own affair.
        self.fragments = {n: each for n, each in catalog.fragments.items() if n >= 0 and not each.drafter}
        self.reports = sorted(map(_Report._make, reports), key=lambda report: report.address)
        self.live = {report.node_id: report for report in self.reports}
        # A table that is still being filled has no name that a user knows.
        self.shown = [table for table in self.schema.tables if table.owner or table.lapses_at is None]
        # A deposed leader may not know it yet, so the latest term wins.
        claims = [(term, group, report) for report in self.reports for group, term, _, _ in report.led]
        self.leaders = {group: report for _, group, report in sorted(claims, key=lambda claim: claim[0])}
        self.configs = {(each.node_id, group): config for each in self.reports for group, *config in each.held}
        self.caught_up = {(each.node_id, group, n) for each in self.reports for group, _, n, is_so in each.led if is_so}

    def address(self, node_id: ID) -> str:
        known = self.live.get(node_id) or self.catalog.members.get(node_id)
        return known.address if known else "a lost node"

    def addresses(self, ids: Iterable[ID]) -> str:
        return ", ".join(map(self.address, ids))

    def details(self) -> list[Row]:
        return [row for report in self.reports for row in report.details]


def _is_settled(cluster: _Cluster, number: int, fragment: Fragment) -> bool:
    leader, wanted = cluster.leaders.get(number), set(fragment.wanted)
    if not leader or leader.node_id != fragment.wanted[0]:
        return False
    voters, learners = cluster.configs[leader.node_id, number]
    is_caught_up = all(n in cluster.live and (leader.node_id, number, n) in cluster.caught_up for n in wanted)
    return set(voters) == set(fragment.placed) == wanted and not learners and is_caught_up


def _cluster(cluster: _Cluster) -> Iterator[Row]:
    members, fragments = cluster.catalog.members, cluster.fragments
    is_balancing = any(report.to_balance or report.moves for report in cluster.reports)
    is_settled = not is_balancing and all(_is_settled(cluster, *each) for each in fragments.items())
    yield len(members), len(cluster.live.keys() & members.keys()), int(is_settled)


def _nodes(cluster: _Cluster) -> Iterator[Row]:
    for node_id, member in cluster.catalog.members.items():
        report = cluster.live.get(node_id)
        state = "live" if report else "dead" if member.is_dead else "silent"
        process = report.details if report else (None, None)
        yield cluster.address(node_id), f"{node_id:040x}", state, int(member.holds_replicas), *process


def _tables(cluster: _Cluster) -> Iterator[Row]:
    for table in cluster.schema.published:
        partition = ", ".join(table.columns[position].name for position in table.partition)
        spread: Row = partition or None, table.replicas, table.max_nodes, len(cluster.catalog.fragments_of(table))
        if table.placement == LOCAL:
            spread = None, 1, None, None
        ttl_column = next((column.name for column in table.columns if column.id == table.ttl_column), None)
        yield table.name, table.placement, *spread, table.ttl, ttl_column, clause_of(cluster.schema, table), table.id


def _grants(cluster: _Cluster) -> list[Row]:
    objects: list[Table | View] = [*cluster.schema.published, *cluster.schema.views]
    return [(each.name, *grant) for each in objects for grant in each.grants]


def _installed(cluster: _Cluster) -> Iterator[Row]:
    wanted = dict(cluster.schema.installed)
    for report in cluster.reports:
        present = {name: (packed, error) for name, packed, error in report.details}
        for name in wanted | present:
            packed, error = present.get(name, (None, None))
            state = ("pending", None) if packed != wanted.get(name) else ("failed" if error else "running", error)
            yield name, report.address, *state


def _fragments(cluster: _Cluster) -> Iterator[Row]:
    about = {n: (cluster.schema.contents([n]), table.replicas) for n, table in families(cluster.catalog).items()}
    for number, each in cluster.fragments.items():
        voters = cluster.addresses(each.voters), len(each.voters), len(cluster.live.keys() & each.voters)
        yield number, *about.get(each.family, ("p2_catalog", None)), *voters


def _replicas(cluster: _Cluster) -> Iterator[Row]:
    for report in cluster.reports:
        for group, heat, counts in report.details:
            fragment, number = cluster.fragments.get(group), None if group == OWN_ROWS else group
            if group == OWN_ROWS:
                tables, role = [table for table in cluster.shown if table.placement == LOCAL], "leader"
            elif fragment and report.node_id in fragment.placed + fragment.wanted:
                tables = [table for table in cluster.shown if table.family == fragment.family]
                role = "follower" if report.node_id in cluster.configs[report.node_id, group][0] else "learner"
                role = "leader" if cluster.leaders.get(group) is report else role
            else:
                continue
            for table in tables:
                yield table.name, number, report.address, role, dict(counts).get(table.id, 0), heat
            if group == CATALOG:
                yield "p2_catalog", group, report.address, role, 0, heat


def _moves(cluster: _Cluster) -> Iterator[Row]:
    fragments, names = cluster.fragments, {table.family: table.name for table in reversed(cluster.shown)}
    drafts = {table.family for table in cluster.schema.tables} - names.keys()
    for family, move in (move for report in cluster.reports for move in report.moves):
        ends = [fragments.get(number) for number in move.fields[:3:2]] if move.name == "db::shift" else [None]
        if all(ends) and family not in drafts:
            yield (
                names.get(family),
                "rows",
                move.fields[0],
                *(cluster.addresses(e.wanted[:1]) or None for e in ends if e),
            )
    for number, each in fragments.items():
        learners = cluster.configs[leader.node_id, number][1] if (leader := cluster.leaders.get(number)) else ()
        going = cluster.addresses(n for n in each.placed if n not in each.wanted)
        coming = cluster.addresses([n for n in each.wanted if n not in each.placed] or learners)
        if (coming or going) and each.family not in drafts:
            yield names.get(each.family, "p2_catalog"), "copy", number, going or None, coming or None


_ROWS: dict[str, Callable[[_Cluster], Iterable[Row]]] = {
    "p2_cluster": _cluster,
    "p2_nodes": _nodes,
    "p2_tables": _tables,
    "p2_grants": _grants,
    "p2_revoked": lambda cluster: [(name,) for name in cluster.schema.revoked],
    "p2_installed": _installed,
    "p2_fragments": _fragments,
    "p2_replicas": _replicas,
    "p2_moves": _moves,
    "p2_streams": lambda cluster: listing.rows(cluster.details()),
}


def rows(table: str, catalog: Catalog, reports: Sequence[Row]) -> list[Row]:
    return list(_ROWS.get(table, _Cluster.details)(_Cluster(catalog, reports)))
