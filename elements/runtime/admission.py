"""What a client may send to a node."""

from elements.errors import Refused
from elements.program import Program, is_private
from elements.runtime.workspace import Workspace, misfit
from elements.shapes import Shape
from elements.suggestions import did_you_mean
from elements.values import Fact, Row, brief

_LONGEST_NAME = 100  # Comparing a longer one with every relation would hold up the node.


def _private_name(row: Row) -> str | None:
    unseen = list(row)
    for value in unseen:  # It grows meanwhile.
        if type(value) is tuple:
            unseen += value
        elif type(value) is Fact:
            if is_private(value.name):
                return value.name
            unseen += value.fields
    return None


def _wrong_type(shape: Shape, row: Row) -> str | None:
    try:
        return shape.misfit_of_fields(row)
    except RecursionError:  # A record may hold its own kind.
        return "the tuple is nested too deeply"


def check_client_tuple(workspace: Workspace, name: str, row: Row) -> None:
    if private := name if is_private(name) else _private_name(row):
        raise Refused(f"{brief(private)} is private, so a client cannot send it")
    relation = workspace.relation(name)
    if problem := misfit(relation, row):
        raise Refused(problem)
    if relation.shape and (problem := _wrong_type(relation.shape, row)):
        raise Refused(problem)
    if row[relation.location] != workspace.address:
        raise Refused(f"{name} is located at {brief(row[relation.location])}, not at {workspace.address}")


def unheard(program: Program, name: str) -> str | None:
    if name in program.relations or name.startswith("sys::"):
        return None
    hint = did_you_mean(name[:_LONGEST_NAME], [other for other in program.relations if not is_private(other)])
    if private := next((other for other in program.relations if other.endswith(f"::{name}")), None):
        hint = f"{private} is private to its module. {hint or ''}"
    return f"the rules have no relation {brief(name)}. {hint or ''}".rstrip(". ")
