"""What the commands that change the catalog share."""

from elements.values import Value
from p2node._client.connection import Connection
from p2node._errors import OperationalError


def request(db: Connection, timeout_s: float, name: str, *fields: Value) -> None:
    """Send a tuple that ends in `done` or `failed`. Raises TimeoutError."""
    db.send(name, db.node, db.address, 1, *fields)
    reply = db.receive(timeout_s)
    if reply.name == "failed":
        raise OperationalError(reply.fields[2].removeprefix("invalid: "))
