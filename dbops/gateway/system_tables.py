"""The tables that describe the cluster, made from the catalog and from what every node reports."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import apsw

from dbops.cluster.placer import families
from dbops.gateway.requests import f_summary
from dbops.gateway.sessions import Transactions
from dbops.model.catalog import CATALOG, OWN_ROWS, Catalog, Group
from dbops.model.schema import LOCAL, Table, View
from dbops.storage import layout
from dbops.storage.usage import Usage
from dbops.syntax.table_options import clause_of
from dbops.watches import listing
from elements.functions import f_tostr
from elements.registry import element
from elements.runtime.stages import Context
from elements.values import ID, Fact, Row
from elements.version import VERSION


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
    """report(@N, Ticket, [Table, ToBalance, Moves], Held, Led, Notes, Statements) -> answer(@N, Ticket, [Report])"""
    node, ticket, (table, to_balance, moves), held, led, notes, statements = event.fields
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
        details: list[Row] = [
            (node, f_tostr(client), _summary(context, txn, request), context.now - txn[2][0], txn[3] + 1)
            for txn, client, request in statements
        ]
        report = report._replace(details=tuple(details))
    elif table in ("p2_streams", "_p2_parents"):
        report = report._replace(details=tuple(listing.report(context, table)))
    elif table == "p2_nodes":
        report = report._replace(details=(VERSION, *(report.details or [None])))
    elif table == "p2_rules":
        details = [(node, rule.label, rule.file, rule.line, *counts) for rule, *counts in context.counters()]
        report = report._replace(details=tuple(details))
    yield node, ticket, [report]


def _summary(context: Context, txn: Row, request: Fact) -> str:
    if transaction := context.shared(Transactions).get(txn[:3]):
        request = Fact("db::transaction", (transaction.latest,))
    return request if isinstance(request, str) else f_summary(request)


def _leaders(reports: Sequence[_Report]) -> dict[Group, _Report]:
    """A deposed leader may not know it yet, so the latest term wins."""
    claims = sorted(((term, number) for number, report in enumerate(reports) for _, term, _, _ in report.led))
    return {
        group: reports[number]
        for term, number in dict.fromkeys(claims)
        for group, own, _, _ in reports[number].led
        if own == term
    }


def _is_settled(catalog: Catalog, reports: Sequence[_Report]) -> bool:
    live = {report.node_id for report in reports}
    leaders = _leaders(reports)
    memberships = {
        (report.node_id, group): (set(voters), learners)
        for report in reports
        for group, voters, learners in report.held
    }
    caught_up = {
        (report.node_id, group, other)
        for report in reports
        for group, _, other, is_caught_up in report.led
        if is_caught_up
    }
    return not any(report.to_balance or report.moves for report in reports) and all(
        number in leaders
        and (leader := leaders[number].node_id) == fragment.wanted[0]
        and memberships[leader, number] == (set(fragment.wanted), ())
        and set(fragment.placed) == set(fragment.wanted)
        and all(node_id in live and (leader, number, node_id) in caught_up for node_id in fragment.wanted)
        for number, fragment in catalog.fragments.items()
    )


def _without_drafts(catalog: Catalog) -> list[Table]:
    """A table that is still being filled has no name that a user knows."""
    return [table for table in catalog.schema.tables if table.owner or table.lapses_at is None]


def _replicas(catalog: Catalog, reports: Sequence[_Report]) -> Iterator[Row]:
    leaders, shown = _leaders(reports), _without_drafts(catalog)
    for report in reports:
        voters = {group: voters for group, voters, _ in report.held}
        for group, heat, counts in report.details:
            fragment = catalog.fragments.get(group)
            if group == OWN_ROWS:
                tables, role = [table for table in shown if table.placement == LOCAL], "leader"
            elif fragment and report.node_id in fragment.placed + fragment.wanted:
                tables = [table for table in shown if table.family == fragment.family]
                role = (
                    "leader"
                    if leaders.get(group) is report
                    else "follower"
                    if report.node_id in voters[group]
                    else "learner"
                )
            else:
                continue
            for table in tables:
                yield (
                    table.name,
                    None if group == OWN_ROWS else group,
                    report.address,
                    role,
                    dict(counts).get(table.id, 0),
                    heat,
                )
            if group == CATALOG:
                yield "p2_catalog", group, report.address, role, 0, heat


def _fragments(catalog: Catalog, live: dict[ID, str]) -> Iterator[Row]:
    addresses = {n: member.address for n, member in catalog.members.items()} | live
    about = {family: (catalog.schema.contents([family]), table.replicas) for family, table in families(catalog).items()}
    for number, each in catalog.fragments.items():
        contents, replicas = about.get(each.family, ("p2_catalog", None))
        nodes = ", ".join(addresses.get(n, "a lost node") for n in each.voters)
        yield number, contents, replicas, nodes, len(each.voters), len(live.keys() & each.voters)


def _moves(catalog: Catalog, reports: Sequence[_Report]) -> Iterator[Row]:
    names = {table.family: table.name for table in reversed(_without_drafts(catalog))}
    drafts = {table.family for table in catalog.schema.tables} - names.keys()

    def addresses(ids: Iterable[ID]) -> str | None:
        return ", ".join(catalog.members[n].address if n in catalog.members else "a lost node" for n in ids) or None

    for family, move in (move for report in reports for move in report.moves):
        ends = [catalog.fragments.get(number) for number in move.fields[:3:2]] if move.name == "db::shift" else [None]
        if all(ends) and family not in drafts:
            yield names.get(family), "rows", move.fields[0], *(addresses(end.wanted[:1]) for end in ends if end)
    leaders = _leaders(reports)
    learning = {group: ids for report in reports for group, _, ids in report.held if leaders.get(group) is report}
    for number, each in catalog.fragments.items():
        coming, going = (
            [n for n in each.wanted if n not in each.placed],
            [n for n in each.placed if n not in each.wanted],
        )
        if (coming or going or learning.get(number)) and each.family not in drafts:
            yield (
                names.get(each.family, "p2_catalog"),
                "copy",
                number,
                addresses(going),
                addresses(coming or learning.get(number, ())),
            )


def _table(catalog: Catalog, table: Table) -> Row:
    partition = ", ".join(table.columns[position].name for position in table.partition)
    expiry = table.ttl, next((column.name for column in table.columns if column.id == table.ttl_column), None)
    if table.placement == LOCAL:
        return table.name, table.placement, None, 1, None, None, *expiry
    return (
        table.name,
        table.placement,
        partition or None,
        table.replicas,
        table.max_nodes,
        len(catalog.fragments_of(table)),
        *expiry,
    )


def _installed(catalog: Catalog, report: _Report) -> Iterator[Row]:
    wanted = dict(catalog.schema.installed)
    present = {name: (packed, error) for name, packed, error in report.details}
    for name in wanted | present:
        packed, error = present.get(name, (None, None))
        is_pending = packed != wanted.get(name)
        yield name, report.address, *(("pending", None) if is_pending else ("failed" if error else "running", error))


def rows(table: str, catalog: Catalog, plain_reports: Sequence[Row]) -> list[Row]:
    reports = sorted((_Report(*report) for report in plain_reports), key=lambda report: report.address)
    live = {report.node_id: report.address for report in reports}
    if table == "p2_cluster":
        return [(len(catalog.members), len(live.keys() & catalog.members.keys()), int(_is_settled(catalog, reports)))]
    if table == "p2_grants":
        objects: list[Table | View] = [*catalog.schema.published, *catalog.schema.views]
        return [(each.name, *grant) for each in objects for grant in each.grants]
    if table == "p2_revoked":
        return [(name,) for name in catalog.schema.revoked]
    if table == "p2_installed":
        return [row for report in reports for row in _installed(catalog, report)]
    if table == "p2_nodes":
        processes = {report.node_id: report.details for report in reports}
        return [
            (
                live.get(n, member.address),
                f"{n:040x}",
                "live" if n in live else "dead" if member.is_dead else "silent",
                int(member.holds_replicas),
                *(processes.get(n) or (None, None)),
            )
            for n, member in catalog.members.items()
        ]
    if table == "p2_tables":
        return [(*_table(catalog, each), clause_of(catalog.schema, each), each.id) for each in catalog.schema.published]
    if table == "p2_streams":
        return listing.rows([row for report in reports for row in report.details])
    if table == "p2_fragments":
        return list(_fragments(catalog, live))
    if table == "p2_moves":
        return list(_moves(catalog, reports))
    if table == "p2_replicas":
        return list(_replicas(catalog, reports))
    return [row for report in reports for row in report.details]
