"""The Python client's requests, and what rules can ask of any request."""

from collections.abc import Iterator
from typing import Any

from dbops.gateway import programs, statements
from dbops.gateway.replies import BY_ASKER, Request
from dbops.gateway.sessions import read_options, read_parameters
from dbops.jobs import runs
from dbops.model.clients import require_admin
from dbops.model.needs import Attempt, Done, Steps
from dbops.model.packing import unpack
from dbops.model.requests import REQUESTS, Asker, request
from elements.registry import function
from elements.values import Fact, Value

_SUMMARY_CHARACTERS = 1000


def _texts(text: Value, *_: Value) -> str:
    return "; ".join(map(str, text)) if isinstance(text, tuple) else str(text)


@request("db::execute", _texts, Asker.CLIENT)
def _execute(attempt: Attempt, text: Value, packed: Value, is_many: Value, options: Value) -> Steps[Done]:
    """`text` is a statement, a program's list of them, or a request of a batch run."""
    if options:
        attempt.options = read_options(options)
    if isinstance(text, Fact):
        require_admin(attempt.client, "running a job")
        return runs.request(attempt, text.name, read_parameters("", packed))
    if isinstance(text, tuple):
        return programs.run(attempt, text, read_parameters("", packed))
    return statements.run(attempt, text, read_parameters(text, packed), bool(is_many))


@function
def f_asker(request: Fact) -> str:
    return REQUESTS[_typed(request).name].asker.value


@function
def f_summary(request: Fact) -> str:
    """A request as p2_queries shows it."""
    request = _typed(request)
    text = REQUESTS[request.name].summary(*request.fields)
    return text[:_SUMMARY_CHARACTERS].encode(errors="replace").decode()  # A transaction outlives a refused text.


# Requests that still come as lists.


def _typed(request: Any) -> Fact:
    if isinstance(request, Fact):
        return request
    return Fact(request[0] if request[0] in REQUESTS else f"db::{request[0]}", tuple(request[1]))


class _Listed(Request):
    is_own = True

    def done(self, done: Any) -> Iterator[Fact]:
        match self._request.name:
            case "db::cut":
                yield Fact("cutTaken", (*self._to, done))
            case "db::expire":
                yield Fact("say", (self._node, "expired", *self._to, self._request.fields[-1]))
            case _:
                yield Fact("completed", (*self._to, done))


def make_request(node: str, client: Value, request_id: Value, request: Fact) -> Request:
    kind = REQUESTS[_typed(request).name]
    is_listed = kind.asker is Asker.DATABASE and not isinstance(request, Fact)
    return (_Listed if is_listed else BY_ASKER[kind.asker])(node, client, request_id, _typed(request))


def _old(name: str, summary: str, module: str, function: str, asker: Asker = Asker.DATABASE) -> None:
    def run(attempt: Attempt, *fields: Any) -> Any:
        fields = (*fields[:2], unpack(fields[2])) if name == "expire" else fields
        return getattr(__import__(f"dbops.{module}", fromlist=[function]), function)(attempt, *fields)

    if f"db::{name}" not in REQUESTS:
        request(f"db::{name}", summary, asker)(run)


_old("cut", "a cut of the watch {1[0]}", "watches.streams", "cut")
_old("chunk", "a chunk of the job {1[0]}", "jobs.chunks", "run")
_old("expire", "expire {0}", "expiry.deletions", "delete")
_old("batch", "part of a batch run", "jobs.runs", "part")
