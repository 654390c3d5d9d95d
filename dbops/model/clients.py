"""A restricted client's name is the last part of its reply address, and it may give no other address.

So the name goes wherever its requests go, and nothing has to keep track of who asked.
"""

from dbops.model.errors import SqlError
from elements.errors import Refused
from elements.registry import function
from elements.values import Row, Value, brief

STRATEGIES = {
    "aggregateData": ("auto", "central", "distributed", "tree"),
    "joinStart": ("auto", "central", "broadcast", "rehash"),
}

_MARK, _ADMIN_MARK = "/as/", "/by/"
_OPEN_TUPLES = frozenset(
    (
        *("insertData", "queryData", "scanLocal", "aggregateData", "joinStart", "sql", "subscribe", "unsubscribe"),
        *("p2Execute", "p2Step", "p2Watch", "p2More", "p2Cancel", "p2Ping"),
    )
)


def restricted(address: str, name: str) -> str:
    return f"{address}{_MARK}{name}"


def name_in(address: Value) -> str | None:
    """None for an admin, or a rule."""
    return address.partition(_MARK)[2] or None if isinstance(address, str) else None


def signed(address: str, admin: str) -> str:
    return f"{address}{_ADMIN_MARK}{admin}"


def admin_in(address: Value) -> str | None:
    """The name on an admin's key, if it has one."""
    return address.partition(_ADMIN_MARK)[2] or None if isinstance(address, str) else None


@function
def f_isRestricted(address: Value) -> bool:
    return name_in(address) is not None


def needs_admin(name: str, action: str) -> str:
    return f"permission denied: {action} needs an admin key, and this is the key of {name}"


def require_admin(name: str | None, action: str) -> None:
    if name:
        raise SqlError(needs_admin(name, action))


def check_tuple(address: str, relation: str, row: Row) -> None:
    """Raise Refused unless the client with this address may send the tuple."""
    if not (name := name_in(address)):
        return
    if relation not in _OPEN_TUPLES:
        action = "changing the members" if relation in ("p2Leave", "p2Forget") else f"sending {brief(relation)}"
        raise Refused(needs_admin(name, action))
    if row[1:2] != (address,):
        raise Refused(needs_admin(name, "a reply address other than the client's own"))
    if relation in STRATEGIES and row[-1] not in STRATEGIES[relation]:  # A user's rules would read for it, unchecked.
        raise Refused(needs_admin(name, f"a strategy other than {', '.join(STRATEGIES[relation])}"))
