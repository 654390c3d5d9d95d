from contextlib import closing

import click

from p2node._cli.installing import change_everywhere
from p2node._cli.options import client_options
from p2node._client.sockets import SocketChannel, connect, keys_in
from p2node._terminal import printable


@click.command()
@click.argument("name")
@client_options
def uninstall(name: str, node: str, timeout_s: float, tls: str | None) -> None:
    """Remove the rules installed under NAME: from every member if that was with --all, else from this node."""
    with closing(SocketChannel(node, timeout_s, keys_in(tls))) as channel:
        place, is_shared = channel.node, name in list(channel.request("shared"))
        for warning in () if is_shared else channel.request("uninstall", name):
            click.echo(printable(warning), err=True)
    if is_shared:
        with connect(node, timeout_s, tls=tls) as db:
            place = change_everywhere(db, name, None, timeout_s)
    click.echo(printable(f"uninstalled {name} from {place}"))
