import json
import math
import time
from typing import Any

import click

from p2node._cli import verifying
from p2node._cli.options import client_options
from p2node._cli.tolerance import NO_TOLERANCE, tolerated_failures
from p2node._client.connection import Connection
from p2node._client.permission import require_admin
from p2node._client.sockets import connect
from p2node._columns import columns
from p2node._errors import NotAdmitted, OperationalError

_POLL_S = 0.2

_NODES = """
    SELECT address, state, coalesce(replicas, 0) AS replicas, coalesce(leading, 0) AS leading, id
    FROM p2_nodes LEFT JOIN (
        SELECT node, count(DISTINCT fragment) AS replicas,
               count(DISTINCT fragment) FILTER (WHERE role = 'leader') AS leading
        FROM p2_replicas GROUP BY node
    ) ON node = address AND state != 'dead'  -- A new member may have a dead one's address.
    ORDER BY address
"""
# Each node's share of a LOCAL table counts as a fragment. A table has as many copies as its weakest fragment.
_TABLES = """
    SELECT name, sum(held) AS "rows", max(count(held), coalesce(fragments, 0)) AS fragments,
           iif(count(held) < fragments, 0, min(copies)) AS copies
    FROM p2_tables LEFT JOIN (
        SELECT table_name, coalesce(max("rows") FILTER (WHERE role = 'leader'), max("rows")) AS held,
               sum(role != 'learner') AS copies
        FROM p2_replicas WHERE table_name != 'p2_catalog' GROUP BY table_name, coalesce(fragment, node)
    ) ON table_name = name
    GROUP BY name ORDER BY name
"""
_SPREAD = """
    SELECT table_name, node, sum("rows") FROM p2_replicas WHERE table_name != 'p2_catalog' GROUP BY 1, 2 ORDER BY 1, 2
"""
_MOVES = 'SELECT table_name AS "table", kind, fragment, source, target FROM p2_moves ORDER BY 1, 3'
_BAR_WIDTH = 30


@click.command()
@click.option("--wait", is_flag=True, help="First wait until the cluster has settled. Fail if it does not in time.")
@click.option("--verify", is_flag=True, help="Compare the replicas of every fragment. Fail unless all agree.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@client_options
def status(wait: bool, verify: bool, as_json: bool, node: str, timeout_s: float, tls: str | None) -> None:
    """Show the cluster's health, its nodes, each table's spread over those that answer, and the moves under way.

    A cluster has settled when every fragment has all its copies, up to date and on live nodes, and the balancer has
    nothing left to do.
    """
    health = _await_settled(node, timeout_s, tls) if wait else None
    with connect(node, timeout_s, tls=tls) as db:
        if verify:
            require_admin(db, "comparing replicas")
        health = health or _health(db)
        report: dict[str, Any] = health | {"tolerates": tolerated_failures(db)}
        report |= {"members": _records(db, _NODES), "tables": _records(db, _TABLES)}
        report["moves"], spread = _records(db, _MOVES), db.execute(_SPREAD).fetchall()
        if verify:
            report["verified"] = verifying.verify(db, timeout_s)
    for table in report["tables"]:
        table["spread"] = {holder: rows for name, holder, rows in spread if name == table["name"]}
    click.echo(json.dumps(report) if as_json else _text(report))
    if verify:
        verifying.require_agreement(report["verified"])
    if wait and not health["settled"]:
        raise OperationalError(f"the cluster did not settle within {timeout_s:g} s")


def _records(db: Connection, sql: str) -> list[dict[str, Any]]:
    cursor = db.execute(sql)
    names = [column[0] for column in cursor.description or ()]
    return [dict(zip(names, row, strict=True)) for row in cursor]


def _health(db: Connection) -> dict[str, Any]:
    ((nodes, live, settled),) = db.execute("SELECT nodes, live, settled FROM p2_cluster")
    return {"nodes": nodes, "live": live, "settled": bool(settled)}


def _await_settled(node: str, timeout_s: float, tls: str | None) -> dict[str, Any]:
    """The last health that was seen. The node itself may still be starting."""
    deadline, health, cause = time.monotonic() + timeout_s, None, ""
    while (left_s := deadline - time.monotonic()) > 0:
        try:
            with connect(node, left_s, tls=tls) as db:
                health = _health(db)
            if health["settled"]:
                break
        except NotAdmitted:
            raise
        except OperationalError as error:
            cause = f": {error}"
        time.sleep(min(_POLL_S, left_s))
    if health is None:
        raise OperationalError(f"the cluster did not settle within {timeout_s:g} s{cause}")
    return health


def _text(report: dict[str, Any]) -> str:
    parts = [f"{'settled' if report['settled'] else 'not settled'}: {report['live']} of {report['nodes']} nodes live"]
    if not report["tolerates"]:
        parts[0] += f"\n{NO_TOLERANCE}"
    for key, titles in ("members", "node state replicas leading"), ("tables", "table rows fragments copies"):
        if report[key]:
            parts.append(columns(titles.split(), [list(record.values())[:4] for record in report[key]]))
    bars = [
        [table["name"], holder, rows, "#" * math.ceil(_BAR_WIDTH * rows / max(table["spread"].values()))]
        for table in report["tables"]
        if any(table["spread"].values())
        for holder, rows in table["spread"].items()
    ]
    if bars:
        parts.append(columns(["table", "node", "rows", "spread"], bars))
    if report["moves"]:
        parts.append(
            columns(["table", "moving", "fragment", "from", "to"], [list(m.values()) for m in report["moves"]])
        )
    if "verified" in report:
        parts.append(verifying.describe(report["verified"]))
    return "\n\n".join(parts)
