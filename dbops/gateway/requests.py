"""The Python client's statements that commit by themselves, and the start of any request."""

from dbops.gateway import programs, scripts, statements
from dbops.gateway.replies import BY_ASKER, Request
from dbops.gateway.sessions import read_options, read_parameters
from dbops.jobs import runs
from dbops.model.clients import require_admin
from dbops.model.errors import SqlError
from dbops.model.needs import Attempt, Done, Steps
from dbops.model.requests import REQUESTS, Asker, request
from elements.registry import function
from elements.values import Fact, Value


def _texts(text: Value, *_: Value) -> str:
    return "; ".join(map(str, text)) if isinstance(text, tuple) else str(text)


@request("db::execute", _texts, Asker.CLIENT)
def _execute(attempt: Attempt, text: Value, packed: Value, is_many: Value, options: Value) -> Steps[Done]:
    """`text` is a statement, a program's list of them, or a request of a batch run."""
    if options:
        attempt.options = read_options(options)
    if attempt.options.direct:  # Here it might reach other LOCAL rows than at its connection's own node.
        raise SqlError("the statement cannot take the short path; nothing changed", "Unavailable")
    if isinstance(text, Fact):
        require_admin(attempt.client, "running a job")
        return runs.request(attempt, text.name, read_parameters("", packed))
    if isinstance(text, tuple):
        return programs.run(attempt, text, read_parameters("", packed))
    if attempt.options.script:
        return scripts.alone(attempt, (text, *read_parameters(text, packed)))
    return statements.run(attempt, text, read_parameters(text, packed), bool(is_many))


def make_request(node: str, client: Value, request_id: Value, request: Fact) -> Request:
    return BY_ASKER[REQUESTS[request.name].asker](node, client, request_id, request)


@function
def f_asker(request: Fact) -> str:
    return REQUESTS[request.name].asker.value
