"""The kinds of request. Each layer registers its own, and the gateway runs them all as statements.

A request is a tuple value: `submit(@N, Client, Id, cut(Key, Spec), Timeout)` runs the generator that is registered as
`db::cut`, with `(attempt, key, spec)`.
"""

from collections.abc import Callable
from enum import StrEnum, auto
from typing import Any, NamedTuple, TypeVar

from dbops.model.needs import Steps

_Run = TypeVar("_Run", bound=Callable[..., Steps[Any]])


class Asker(StrEnum):
    """Who sends a kind of request, which decides its replies."""

    DATABASE = auto()  # It gets `completed` or `aborted`. Such work paces itself, so is never refused for overload.
    RULES = auto()  # A user's rules or a command. It gets `rows`, and then `done` or `failed`.
    CLIENT = auto()  # The Python client. It gets the p2 tuples.


class RequestKind(NamedTuple):
    run: Callable[..., Steps[Any]]
    summary: Callable[..., str]
    asker: Asker


REQUESTS: dict[str, RequestKind] = {}


def request(name: str, summary: str | Callable[..., str], asker: Asker = Asker.DATABASE) -> Callable[[_Run], _Run]:
    """`summary` is what p2_queries shows: a format for the request's fields, or a function of them."""

    def register(run: _Run) -> _Run:
        REQUESTS[name] = RequestKind(run, summary.format if isinstance(summary, str) else summary, asker)
        return run

    return register
