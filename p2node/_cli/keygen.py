import re
from datetime import UTC, datetime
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
_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_DEFAULT_LIFETIME = "30d"


def _duration(text: str) -> int:
    if not (match := re.fullmatch(r"([1-9][0-9]{0,4})([smhd])", text)):
        raise ValueError(f"{text} is not a length of time, such as 15m, 12h or 90d")
    return int(match[1]) * _UNITS_S[match[2]]


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@click.option(f"--{CLIENT}", metavar="NAME", help="Add DIR/NAME, for a client that may do only what GRANT allows.")
@click.option(f"--{NODE}", metavar="NAME", help="Add DIR/NAME, for a node whose key can be revoked by itself.")
@click.option(f"--{ADMIN}", metavar="NAME", help="Add DIR/NAME, for another admin.")
@click.option("--token", metavar="NAME", help="Print a bearer token for --libsql, which may do what NAME may.")
@click.option(
    "--expires",
    "lifetime_s",
    metavar="TIME",
    type=_duration,
    help=f"How long the token lasts, such as 15m or 12h.  [default: {_DEFAULT_LIFETIME}]",
)
def keygen(folder: Path, token: str | None, lifetime_s: int | None, **names: str | None) -> None:
    """Make a cluster's keys in DIR/ca, DIR/node and DIR/admin, add one to them, or print a token.

    \b
    p2node keygen keys
    p2node keygen keys --client analyst
    p2node keygen keys --token shop --expires 90d
    """
    if lifetime_s and token is None:
        raise click.UsageError("--expires is for --token; a key lasts until it is revoked")
    holders = [Holder(role, name) for role, name in names.items() if name is not None]
    for holder in holders:  # With --token, stdout has the token alone.
        click.echo(printable(f"wrote {issuing.issue(folder, holder)}: {_USES[holder.role]}"), err=token is not None)
    if token is not None:
        _print_token(folder, token, lifetime_s or _duration(_DEFAULT_LIFETIME))
    elif not holders:
        for written in issuing.found(folder):
            click.echo(printable(f"wrote {written}: {_USES[written.name]}"))


def _print_token(folder: Path, name: str, lifetime_s: int) -> None:
    from p2node._keys import tokens

    text, token = tokens.issue(folder, name, lifetime_s)
    rights = "everything" if token.holder.role == ADMIN else f"what GRANT allows {name}"
    end = datetime.fromtimestamp(token.expires_at, UTC)
    click.echo(f"this token may do {rights}, until {end:%Y-%m-%d %H:%M} UTC", err=True)
    click.echo(text)
