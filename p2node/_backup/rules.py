"""The rule files that are installed on all members: packed in the catalog, and as text in a backup."""

import json
from collections.abc import Sequence
from typing import Any

from elements.codec import decode, encode
from elements.errors import Error
from p2node._client.connection import Connection
from p2node._client.requests import request
from p2node._errors import Unavailable
from p2node._network.rulebook import Installed


def installed_on(db: Connection) -> dict[str, bytes]:
    """By name, in the order in which they are compiled."""
    try:
        return dict(request(db, db._session.timeout_s, "p2Installed"))
    except TimeoutError:
        raise Unavailable(db._session.silence()) from None


def install(db: Connection, name: str, packed: bytes | None) -> None:
    """None takes the file out."""
    try:
        request(db, db._session.timeout_s, "p2Install", name, packed)
    except TimeoutError:
        raise Unavailable(db._session.silence()) from None


def as_row(name: str, packed: bytes) -> tuple[str, ...] | None:
    """None for what no node can run either."""
    try:
        source, defines = Installed.parse(decode(packed))
        row = name, source.name, source.text, json.dumps(dict(source.includes)), json.dumps(defines)
        "".join(row).encode()
    except (Error, UnicodeError):
        return None
    return row


def from_row(row: Sequence[Any]) -> tuple[str, bytes] | None:
    """None if it makes no sense."""
    name, file, text, *objects = row
    try:
        includes, defines = (tuple(json.loads(each).items()) for each in objects)
        packed = encode(((file, text, includes), defines))
    except (Error, AttributeError, TypeError, ValueError, RecursionError):
        return None
    return (name, packed) if isinstance(name, str) and as_row(name, packed) else None
