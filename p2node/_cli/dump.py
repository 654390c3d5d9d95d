from contextlib import closing

import click

from elements.values import Fact
from p2node._cli.options import client_options
from p2node._cli.tuples import json_option, print_tuple
from p2node._client.sockets import SocketChannel, keys_in
from p2node._terminal import printable


@click.command()
@click.argument("table")
@json_option
@client_options
def dump(table: str, as_json: bool, node: str, timeout_s: float, tls: str | None) -> None:
    """Print a rule table of a running node. Name a module's private table as module::name."""
    with closing(SocketChannel(node, timeout_s, keys_in(tls))) as channel:
        for row in channel.request("dump" if as_json else "show", table):
            if isinstance(row, str):
                click.echo(printable(row))
            else:
                print_tuple(Fact(table, row) if as_json else row, as_json)
