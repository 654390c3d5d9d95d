"""A peer-to-peer database whose protocols are rule files. What this module exports is public; the rest is private."""

from typing import TYPE_CHECKING, Any

from elements.errors import Error
from elements.values import ID, Fact
from p2node._client.connection import Connection
from p2node._errors import DatabaseError, InterfaceError, OperationalError, ProgrammingError, Unavailable

if TYPE_CHECKING:
    from elements.registry import element, function
    from overlog.errors import RuleError
    from p2node._client.sockets import connect
    from p2node._simulation.simulation import Simulation

# Imported on first use, so that client commands start fast.
_LAZY = {
    "element": "elements.registry",
    "function": "elements.registry",
    "RuleError": "overlog.errors",
    "connect": "p2node._client.sockets",
    "Simulation": "p2node._simulation.simulation",
}

__all__ = [
    "ID",
    "Connection",
    "DatabaseError",
    "Error",
    "Fact",
    "InterfaceError",
    "OperationalError",
    "ProgrammingError",
    "RuleError",
    "Simulation",
    "Unavailable",
    "connect",
    "element",
    "function",
]


def __getattr__(name: str) -> Any:
    from importlib import import_module

    if name not in _LAZY:
        raise AttributeError(f"module 'p2node' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return __all__
