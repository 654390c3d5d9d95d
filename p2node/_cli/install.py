from contextlib import closing
from pathlib import PurePath

import click

from elements.codec import encode
from overlog import bundle
from p2node._cli.installing import change_everywhere
from p2node._cli.options import client_options, define_option
from p2node._client.sockets import SocketChannel, connect, keys_in
from p2node._programs import BUNDLED_FOLDERS
from p2node._terminal import printable


@click.command()
@click.argument("file")
@click.option("--name", metavar="NAME", help="The name to install it under.  [default: the file's, without .olg]")
@click.option("--all", "is_shared", is_flag=True, help="Install it on every present and future member.")
@define_option
@client_options
def install(
    file: str, name: str | None, is_shared: bool, defines: dict[str, str], node: str, timeout_s: float, tls: str | None
) -> None:
    """Add a rule file to a running node, replacing the one installed under the same name.

    The rules last until the node stops, or with --all until they are uninstalled. A file that does not compile changes
    nothing. Each node does its own compiling, so it must have been started with any --plugin that the file needs.
    """
    name = name or PurePath(file).stem
    addition = tuple(bundle(file, BUNDLED_FOLDERS)), tuple(defines.items())
    with closing(SocketChannel(node, timeout_s, keys_in(tls))) as channel:
        for warning in channel.request("vet" if is_shared else "install", name, *addition):
            click.echo(printable(warning), err=True)
        place = channel.node
    if is_shared:
        with connect(node, timeout_s, tls=tls) as db:
            place = change_everywhere(db, name, encode(addition), timeout_s)
    click.echo(printable(f"installed {name} on {place}"))
