"""Tells a watch that can see something from one whose name is a mistake."""

from collections.abc import Iterator, Sequence

from elements.expressions import Constant, Expression, MakeFact
from elements.program import Program
from elements.runtime.admission import unheard
from elements.values import Fact, Value
from p2node._errors import ProgrammingError


def check_watch(name: str, programs: Sequence[Program]) -> None:
    problems = [unheard(program, name) for program in programs]
    if all(problems) and not any(name in each.shapes or name in _tuple_values(each) for each in programs):
        problem = str(problems[0])
        advice = "To watch one that no rule mentions, pass check=False"
        raise ProgrammingError(f"{problem}{'' if problem.endswith('?') else '.'} {advice}")


def _tuple_values(program: Program) -> Iterator[str]:
    """The names of those that the rules build. They arrive by sys::after or sys::emit, though no rule reads them."""
    members = [each for strand in program.strands for element in strand.walk() for each in vars(element).values()]
    for member in (*members, *(field for fact in program.facts for field in fact.fields)):
        for part in member.walk() if isinstance(member, Expression) else ():
            if isinstance(part, MakeFact):
                yield part.name
            elif isinstance(part, Constant):
                yield from _names_in(part.value)


def _names_in(value: Value) -> Iterator[str]:
    if isinstance(value, Fact):
        yield value.name
        yield from _names_in(value.fields)
    elif isinstance(value, tuple):
        for item in value:
            yield from _names_in(item)
