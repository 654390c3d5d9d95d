import time
from collections.abc import Iterator
from contextlib import closing

import click

from elements.values import Fact
from overlog import parse_tuple, tuple_variables
from p2node._cli.options import client_options
from p2node._cli.tuples import json_option, print_tuple
from p2node._client.connection import Connection
from p2node._client.sockets import SocketChannel, keys_in
from p2node._errors import DatabaseError, OperationalError

_LAST_REPLIES = "done", "failed", "lookupResults"


@click.command()
@click.argument("text", metavar="TUPLE")
@click.option("--wait", "awaited", metavar="RELATION", help="Stop at this reply too.")
@json_option
@client_options
def send(text: str, awaited: str | None, as_json: bool, node: str, timeout_s: float, tls: str | None) -> None:
    """Send a tuple to a node, in which Node stands for the node's address and Client for the reply address.

    If it names Client, print the replies until done, failed, lookupResults, the --wait relation or the timeout.

    \b
    p2node send 'queryData(@Node, Client, 1, "sales", [])'
    p2node send 'subscribe(@Node, Client, 1, "SELECT count(*) FROM sales", [])' --timeout 60
    """
    has_replies = "Client" in tuple_variables(text)
    if awaited and not has_replies:
        raise click.UsageError("--wait needs a tuple that names Client, or no reply can find its way back")
    with closing(SocketChannel(node, timeout_s, keys_in(tls))) as channel:
        channel.send(parse_tuple(text, {"Node": channel.node, "Client": channel.address}))
        if not has_replies:
            list(channel.request("sync"))  # Raises if the tuple was refused.
            return
        for reply in _replies(Connection(channel), awaited, timeout_s):
            print_tuple(reply, as_json)
            if reply.name == "failed":
                raise DatabaseError(f"failed: {reply.fields[-1]}")


def _replies(connection: Connection, awaited: str | None, timeout_s: float) -> Iterator[Fact]:
    deadline, has_reply = time.monotonic() + timeout_s, False
    while (left_s := deadline - time.monotonic()) > 0:
        try:
            reply = connection.receive(left_s)
        except TimeoutError:
            break
        yield reply
        if reply.name in _LAST_REPLIES or reply.name == awaited:
            return
        has_reply = True
        if reply.name == "rows":  # Without their done, they may be only a part of the answer.
            awaited = awaited or "done"
    if awaited or not has_reply:
        raise OperationalError(f"no {awaited or 'reply'} came from {connection.node} within {timeout_s:g} s")
