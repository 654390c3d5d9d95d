import click

from p2node._cli.options import client_options
from p2node._cli.tolerance import NO_TOLERANCE, tolerated_failures
from p2node._client.permission import require_admin
from p2node._client.requests import request
from p2node._client.sockets import connect
from p2node._errors import OperationalError, ProgrammingError

# A node that could not count its rows reports none, which must not pass for 0.
_OWN_ROWS = """
    SELECT name, "rows" FROM p2_tables LEFT JOIN p2_replicas ON table_name = name AND node = ?
    WHERE placement = 'local' AND "rows" IS NOT 0
"""
_OTHERS = "SELECT address FROM p2_nodes WHERE state = 'live' AND address != ?"


@click.command()
@click.option("--force", is_flag=True, help="Leave even though its rows of LOCAL tables go with it.")
@client_options
def leave(force: bool, node: str, timeout_s: float, tls: str | None) -> None:
    """Move all copies from the node at --node to the others, take it out of the cluster, and stop it.

    It joins again if it is started again, so disable its service first. For a node that is dead, use forget.
    """
    with connect(node, timeout_s, tls=tls) as db:
        require_admin(db, "changing the members")
        if not force and (own := db.execute(_OWN_ROWS, (db.node,)).fetchall()):
            held = ", ".join(f"{f'{rows:,}' if rows else 'perhaps some'} of {table}" for table, rows in own)
            raise ProgrammingError(
                f"{db.node} has LOCAL rows ({held}), which nobody else has; copy them or say --force"
            )
        others = [address for (address,) in db.execute(_OTHERS, (db.node,))]
        try:
            request(db, timeout_s, "p2Leave")
        except TimeoutError:
            raise OperationalError(
                f"{db.node} is still handing over its copies after {timeout_s:g} s, and will stop when it has. "
                "p2node status shows the moves, and restarting the node calls it off"
            ) from None
        click.echo(f"{db.node} has left")
    try:
        with connect([node, *others], timeout_s, tls=tls) as db:  # The node answers for a moment longer.
            if not tolerated_failures(db):
                click.echo(NO_TOLERANCE)
    except OperationalError as error:
        click.echo(f"warning: cannot tell whether the others can tolerate a failure: {error}", err=True)
