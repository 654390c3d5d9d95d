from contextlib import closing

import click

from p2node._cli.options import client_options
from p2node._client.sockets import SocketChannel
from p2node._terminal import printable


@click.command()
@click.argument("name")
@client_options
def uninstall(name: str, node: str, timeout_s: float) -> None:
    """Remove the rules installed under NAME from a running node."""
    with closing(SocketChannel(node, timeout_s)) as channel:
        for warning in channel.request("uninstall", name):
            click.echo(printable(warning), err=True)
        click.echo(printable(f"uninstalled {name} from {channel.node}"))
