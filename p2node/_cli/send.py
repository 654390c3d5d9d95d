import time
from collections.abc import Iterator
from contextlib import closing

import click

from elements.values import ID, Fact
from overlog import parse_tuple, tuple_variables
from p2node._cli.options import client_options
from p2node._cli.tuples import json_option, print_tuple
from p2node._client.connection import Connection
from p2node._client.sockets import SocketChannel, keys_in
from p2node._errors import DatabaseError, OperationalError, ProgrammingError
from p2node._terminal import counted

_LAST_REPLIES = "done", "failed", "lookupResults"


@click.command()
@click.argument("text", metavar="TUPLE")
@click.option("--wait", "awaited", metavar="RELATION", help="Stop at this reply too.")
@json_option
@client_options
def send(text: str, awaited: str | None, as_json: bool, node: str, timeout_s: float, tls: str | None) -> None:
    """Send a tuple to a node, in which Node stands for the node's address and Client for the reply address.

    If it names Client, print the replies until done, failed, lookupResults, the --wait relation or the timeout.
    After a broadcast or a walk, wait for one such reply from each node.

    \b
    p2node send 'queryData(@Node, Client, 1, "sales", [])'
    p2node send 'subscribe(@Node, Client, 1, "SELECT count(*) FROM sales", [])' --timeout 60
    """
    has_replies = "Client" in tuple_variables(text)
    if awaited and not has_replies:
        raise click.UsageError("--wait needs a tuple that names Client, or no reply can find its way back")
    with closing(SocketChannel(node, timeout_s, keys_in(tls))) as channel:
        fact = parse_tuple(text, {"Node": channel.node, "Client": channel.address})
        nodes = _count_nodes(channel, timeout_s) if has_replies and _is_for_all(fact) else 1
        channel.send(fact)
        if not has_replies:
            list(channel.request("sync"))  # Raises if the tuple was refused.
            return
        failure = None
        for reply in _replies(Connection(channel), awaited, nodes, timeout_s):
            print_tuple(reply, as_json)
            if reply.name == "failed":
                failure = failure or reply
        if failure:
            raise DatabaseError(f"failed: {failure.fields[-1]}")


def _is_for_all(fact: Fact) -> bool:
    return fact.name in ("broadcast", "walk") and len(fact.fields) == 3 and isinstance(fact.fields[2], Fact)


def _count_nodes(channel: SocketChannel, timeout_s: float) -> int | None:
    """Go round the overlay by lookups, on a connection of their own. None if one is refused or lost."""
    owners: set[ID] = set()
    key = ID(0)
    with Connection(channel.dial(channel.node, timeout_s)) as probe:
        while True:
            probe.send("lookup", probe.node, key, probe.address, len(owners))
            try:
                while (reply := probe.receive(timeout_s)).fields[4:5] != (len(owners),):
                    pass  # During faults, an earlier one may be answered twice.
            except (ProgrammingError, TimeoutError):
                click.echo(f"warning: lookups could not count the nodes, so this waits {timeout_s:g} s", err=True)
                return None
            if (owner := reply.fields[2]) in owners:
                return len(owners)
            owners.add(owner)
            key = ID(int(owner) + 1)


def _replies(connection: Connection, awaited: str | None, nodes: int | None, timeout_s: float) -> Iterator[Fact]:
    deadline, has_reply, finished = time.monotonic() + timeout_s, False, 0
    while (left_s := deadline - time.monotonic()) > 0:
        try:
            reply = connection.receive(left_s)
        except TimeoutError:
            break
        yield reply
        if reply.name in _LAST_REPLIES or reply.name == awaited:
            finished += 1
            if finished == nodes:
                return
        has_reply = True
        if reply.name == "rows":  # Without their done, they may be only a part of the answer.
            awaited = awaited or "done"
    if finished and nodes:
        raise OperationalError(f"only {finished:,} of {counted(nodes, 'node')} answered within {timeout_s:g} s")
    if not finished and (awaited or not has_reply):
        raise OperationalError(f"no {awaited or 'reply'} came from {connection.node} within {timeout_s:g} s")
