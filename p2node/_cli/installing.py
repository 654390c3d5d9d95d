"""What `install --all`, `uninstall` and `restore` share."""

import time

from p2node._client.connection import Connection
from p2node._client.requests import request
from p2node._errors import OperationalError, OutcomeUnknown

_POLL_S = 0.1


def change_everywhere(db: Connection, name: str, packed: bytes | None, timeout_s: float) -> str:
    """Put a file in the catalog, or take it out, and wait for the live nodes. Says how many they are."""
    deadline = time.monotonic() + timeout_s
    try:
        request(db, timeout_s, "p2Install", name, packed)
    except TimeoutError:
        raise OutcomeUnknown(f"no answer within {timeout_s:g} s; p2_installed shows what the catalog has") from None
    await_nodes(db, name, deadline)
    ((nodes, live),) = db.execute("SELECT nodes, live FROM p2_cluster")
    return f"{live} of {nodes} nodes" + ("; the others follow when they are back" if live < nodes else "")


def await_nodes(db: Connection, name: str, deadline: float) -> None:
    """Raises OperationalError unless every live node has done as the catalog says of this file."""
    while True:
        rows = db.execute("SELECT node, state, error FROM p2_installed WHERE name = ?", (name,)).fetchall()
        if not (pending := [node for node, state, _ in rows if state == "pending"]):
            break
        if time.monotonic() > deadline:
            raise OperationalError(f"the catalog has changed, but {', '.join(pending)} have yet to follow it")
        time.sleep(_POLL_S)
    if failures := [f"{node}: {error}" for node, state, error in rows if state == "failed"]:
        raise OperationalError(
            "\n".join([f"{name} is in the catalog, but these nodes cannot run it; uninstall takes it out", *failures])
        )
