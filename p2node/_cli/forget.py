import click

from p2node._cli.options import client_options
from p2node._client.requests import request
from p2node._client.sockets import connect
from p2node._errors import OutcomeUnknown


@click.command()
@click.argument("member")
@click.option("--force", is_flag=True, help="Go ahead even if that loses rows.")
@client_options
def forget(member: str, force: bool, node: str, timeout_s: float, tls: str | None) -> None:
    """Give up on a dead MEMBER, named by its address or the start of its ID.

    Its copies are made again elsewhere at once, and queries of LOCAL tables no longer miss it.
    """
    with connect(node, timeout_s, tls=tls) as db:
        try:
            request(db, timeout_s, "p2Forget", member, force)
        except TimeoutError:
            raise OutcomeUnknown(f"no answer within {timeout_s:g} s; p2node status shows if it is a member") from None
    click.echo(f"forgot {member}" + ("; rows that only it held are lost" if force else ""))
