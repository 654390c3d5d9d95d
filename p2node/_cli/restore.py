import os
import time
from contextlib import ExitStack
from pathlib import Path

import click

from elements.errors import Error
from p2node._backup.restorer import Choices, Restorer
from p2node._backup.source import open_source
from p2node._cli.copying import load_any, note, progress_display
from p2node._cli.installing import await_nodes
from p2node._cli.options import client_options, plugin_option
from p2node._cli.signals import interrupt_once
from p2node._client.connection import Connection
from p2node._client.permission import require_admin
from p2node._client.sockets import connect
from p2node._keys.layout import CERTIFICATE_FILE
from p2node._keys.tls import Keys
from p2node._terminal import counted, printable


def _parse_moves(_context: click.Context, _option: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    moves: dict[str, str] = {}
    for text in texts:
        old, _, new = text.partition("=")
        if not (old and new):
            raise click.BadParameter(f"{text!r} is not of the form OLD=NEW")
        if moves.setdefault(old, new) != new:
            raise click.BadParameter(f"{old!r} is given twice")
    return moves


def _name_on(keys: str | None) -> str | None:
    if not keys:
        return None
    from cryptography import x509

    folder = Keys(keys).folder  # This checks the files.
    subject = x509.load_pem_x509_certificate((folder / CERTIFICATE_FILE).read_bytes()).subject
    return next((str(each.value) for each in subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)), None)


@click.command()
@click.argument("file", type=click.Path(path_type=Path, readable=False))
@click.option("--replace", is_flag=True, help="Replace the tables, views, indexes and rules whose names FILE uses.")
@click.option("--skip-unsupported", is_flag=True, help="List what cannot be imported, and import the rest.")
@click.option(
    "--move-node",
    "moves",
    metavar="OLD=NEW",
    multiple=True,
    callback=_parse_moves,
    help="Put the LOCAL rows of one address on the member at another. May repeat.",
)
@click.option("--skip-node", metavar="OLD", multiple=True, help="Leave out the LOCAL rows of an address. May repeat.")
@click.option("--skip-grants", is_flag=True, help="Leave out a backup's grants and revoked certificates.")
@click.option("--skip-rules", is_flag=True, help="Leave out the rule files that a backup would install.")
@plugin_option
@client_options
def restore(
    file: Path,
    replace: bool,
    skip_unsupported: bool,
    moves: dict[str, str],
    skip_node: tuple[str, ...],
    skip_grants: bool,
    skip_rules: bool,
    plugins: tuple[str, ...],
    node: str,
    timeout_s: float,
    tls: str | None,
) -> None:
    """Import a backup, or any SQLite FILE, with its indexes, views, triggers and installed rules.

    All of it is checked first, and then imported in one transaction. So a restore that fails leaves the old tables.
    """
    if both := moves.keys() & skip_node:
        raise click.UsageError(f"{min(both)!r} cannot be both moved and skipped")

    def connect_to(member: str | None) -> Connection:
        with ExitStack() as stack:
            db = stack.enter_context(connect(member or node, timeout_s, autocommit=True, tls=tls))
            require_admin(db, "a restore")
            stack.pop_all()
        return db

    load_any(plugins)
    interrupt_once()
    with open_source(file) as source, progress_display() as progress:
        own_key = _name_on(tls or os.environ.get("P2NODE_TLS")) if source.access.revoked else None
        choices = Choices(replace, skip_unsupported, moves, skip_node, skip_grants, own_key, skip_rules)
        restorer = Restorer(source, connect_to, choices, note, progress)
        restorer.run()
    deadline = time.monotonic() + timeout_s
    for name in restorer.installed:
        try:
            with connect_to(None) as db:
                await_nodes(db, name, deadline)
        except Error as error:  # A missing plugin is no reason to drop the rows.
            click.echo(printable(f"warning: {error}"), err=True)
    tables = sum(each.type == "table" for each in restorer.made)
    size = f"{counted(restorer.counts.total(), 'row')} of {counted(tables, 'table')}"
    click.echo(printable(f"restored {size} from {file}"))
