from contextlib import closing
from pathlib import PurePath

import click

from overlog import bundle
from p2node._cli.options import client_options, define_option
from p2node._client.sockets import SocketChannel
from p2node._programs import BUNDLED_FOLDERS
from p2node._terminal import printable


@click.command()
@click.argument("file")
@click.option("--name", metavar="NAME", help="The name to install it under.  [default: the file's, without .olg]")
@define_option
@client_options
def install(file: str, name: str | None, defines: dict[str, str], node: str, timeout_s: float) -> None:
    """Add a rule file to a running node, replacing the one installed under the same name.

    The rules last until the node stops. A file that does not compile changes nothing. The node does the compiling,
    so it must have been started with any --plugin that the file needs.
    """
    source, name = bundle(file, BUNDLED_FOLDERS), name or PurePath(file).stem
    with closing(SocketChannel(node, timeout_s)) as channel:
        for warning in channel.request("install", name, tuple(source), tuple(defines.items())):
            click.echo(printable(warning), err=True)
        click.echo(printable(f"installed {name} on {channel.node}"))
