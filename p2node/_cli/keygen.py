from pathlib import Path

import click

from p2node._keys import issuing
from p2node._keys.layout import ADMIN, CLIENT, NODE, Holder
from p2node._terminal import printable

_USES = {
    issuing.AUTHORITY_FOLDER: "signs more keys; keep it off the nodes",
    NODE: "for --tls on a node",
    ADMIN: "for --tls on a client that may do everything",
    CLIENT: "for --tls on a client that may do what GRANT allows",
}


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@click.option(f"--{CLIENT}", metavar="NAME", help="Add DIR/NAME, for a client that may do only what GRANT allows.")
@click.option(f"--{NODE}", metavar="NAME", help="Add DIR/NAME, for a node whose key can be revoked by itself.")
@click.option(f"--{ADMIN}", metavar="NAME", help="Add DIR/NAME, for another admin.")
def keygen(folder: Path, **names: str | None) -> None:
    """Make a cluster's keys in DIR/ca, DIR/node and DIR/admin, or add one to them.

    \b
    p2node keygen keys
    p2node keygen keys --client analyst
    """
    holders = [Holder(role, name) for role, name in names.items() if name is not None]
    for holder in holders:
        click.echo(printable(f"wrote {issuing.issue(folder, holder)}: {_USES[holder.role]}"))
    for written in () if holders else issuing.found(folder):
        click.echo(printable(f"wrote {written}: {_USES[written.name]}"))
