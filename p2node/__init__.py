"""A peer-to-peer database whose protocols are rule files. What this module exports is public; the rest is private."""

from typing import TYPE_CHECKING, Any

from elements.errors import Error
from elements.values import ID, Fact
from elements.version import VERSION as __version__
from p2node._client.connection import Connection
from p2node._client.cursor import Cursor
from p2node._client.dbapi import (
    BINARY,
    DATETIME,
    NUMBER,
    ROWID,
    STRING,
    Binary,
    Date,
    DateFromTicks,
    Time,
    TimeFromTicks,
    Timestamp,
    TimestampFromTicks,
)
from p2node._client.watch import Watch
from p2node._errors import (
    Conflict,
    DatabaseError,
    DataError,
    IntegrityError,
    InterfaceError,
    InternalError,
    NotSupportedError,
    OperationalError,
    OutcomeUnknown,
    ProgrammingError,
    Unavailable,
    Warning,
)

if TYPE_CHECKING:
    from elements.registry import element, function
    from elements.state.sql_functions import sql_function
    from overlog.errors import RuleError
    from p2node._batch.job import Job
    from p2node._client.async_connection import aconnect
    from p2node._client.sockets import connect
    from p2node._exploring.api import Counterexample, explore
    from p2node._simulation.broken import PropertyBroken
    from p2node._simulation.simulation import Simulation
    from p2node._sqlite_version import sqlite_version, sqlite_version_info

# PEP 249. Threads may share the module but not a connection, and `:name` parameters work too.
apilevel, threadsafety, paramstyle = "2.0", 1, "qmark"

# Imported on first use, so that client commands start fast.
_LAZY = {
    "element": "elements.registry",
    "function": "elements.registry",
    "sql_function": "elements.state.sql_functions",
    "Job": "p2node._batch.job",
    "RuleError": "overlog.errors",
    "aconnect": "p2node._client.async_connection",
    "connect": "p2node._client.sockets",
    "Counterexample": "p2node._exploring.api",
    "explore": "p2node._exploring.api",
    "PropertyBroken": "p2node._simulation.broken",
    "Simulation": "p2node._simulation.simulation",
    "sqlite_version": "p2node._sqlite_version",
    "sqlite_version_info": "p2node._sqlite_version",
}

__all__ = [
    "BINARY",
    "DATETIME",
    "ID",
    "NUMBER",
    "ROWID",
    "STRING",
    "Binary",
    "Conflict",
    "Connection",
    "Counterexample",
    "Cursor",
    "DataError",
    "DatabaseError",
    "Date",
    "DateFromTicks",
    "Error",
    "Fact",
    "IntegrityError",
    "InterfaceError",
    "InternalError",
    "Job",
    "NotSupportedError",
    "OperationalError",
    "OutcomeUnknown",
    "ProgrammingError",
    "PropertyBroken",
    "RuleError",
    "Simulation",
    "Time",
    "TimeFromTicks",
    "Timestamp",
    "TimestampFromTicks",
    "Unavailable",
    "Warning",
    "Watch",
    "__version__",
    "aconnect",
    "apilevel",
    "connect",
    "element",
    "explore",
    "function",
    "paramstyle",
    "sql_function",
    "sqlite_version",
    "sqlite_version_info",
    "threadsafety",
]


def __getattr__(name: str) -> Any:
    from importlib import import_module

    if name not in _LAZY:
        raise AttributeError(f"module 'p2node' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return __all__
