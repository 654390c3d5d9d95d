"""Project: push in, push out. Builds the head's row from the bindings."""

from elements.expressions import Expression, MakeList
from elements.strand.assign import Assign
from elements.strand.match import HEAD


class Project(Assign):
    def __init__(self, fields: tuple[Expression, ...]) -> None:
        super().__init__(HEAD, MakeList(fields))

    def detail(self) -> str:
        return str(self.expression)
