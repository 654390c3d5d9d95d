"""A simulation's lineage: it gives each node a witness, hears of lost tuples, and answers questions."""

from collections.abc import Callable
from itertools import chain

from elements.errors import Error
from elements.program import Program
from elements.runtime.shipping import ROWS
from elements.values import Row
from p2node._errors import ProgrammingError
from p2node._lineage.history import History, Record
from p2node._lineage.terms import Pattern, parse_pattern, value_of
from p2node._lineage.why import MOST_DEPTH, Explainer, Explanation, matching, why
from p2node._lineage.why_not import Inquiry
from p2node._lineage.witness import NodeWitness
from p2node._simulation.broken import PropertyBroken
from p2node._simulation.recorder import Happening

_DEPTHS, _SCREEN_LINES = range(12, 1, -1), 30


class Lineage:
    def __init__(self, now: Callable[[], float]) -> None:
        self.history = History(now)
        self._programs: dict[Program, None] = {}

    def witness(self, node: str, program: Program) -> NodeWitness:
        self._programs[program] = None
        return NodeWitness(self.history, node)

    def crashed(self, node: str) -> None:
        self.history.crashes.append((self.history.now(), node))
        self.history.end_rows(node, "held until the crash")

    def hear(self, happening: Happening) -> None:
        message = happening.message
        if happening.kind == "drop" and message and message.name != ROWS:  # A view's rows are sent again.
            for record in self.history.behind(message.name, message.fields, message.sender):
                record.lost = f"dropped at {happening.time:.3f}: {happening.text}"

    def sent_while_down(self, node: str, name: str, row: Row) -> None:
        record = Record(name, row, self.history.now(), node, "sent from outside", lost=f"dropped: {node} was down")
        self.history.derived[name, row] = self.history.add(record)

    def _pattern(self, text: str) -> Pattern:
        if not isinstance(text, str):
            raise ProgrammingError(f"write the tuple as a string, such as 'link(\"a\", _)', not {text!r}")
        try:
            return parse_pattern(text, list(self._programs))
        except Error as error:
            raise ProgrammingError(str(error)) from None

    def why(self, text: str) -> Explanation:
        """For a tuple that never was, the reasons for that."""
        return why(self.history, self._pattern(text), text) or self.why_not(text)

    def why_not(self, text: str) -> Explanation:
        return Inquiry(self.history, list(self._programs)).why_not(self._pattern(text))

    def records_of(self, broken: PropertyBroken) -> list[Record]:
        """Each row as it had come about by then, and for a #delete also what ended it."""
        found: list[Record | None] = []
        for each in broken.rows:
            name, _, change = each.relation.partition("#")
            pattern = Pattern(name, each.fields)
            for record in chain(matching(self.history, pattern), reversed(self.history.records)):
                time = record.ended if change == "delete" else record.arrived
                if record.key == pattern and time is not None and time <= broken.time:
                    found += [record, record.ender] if change == "delete" else [record]
                    break
        return list(dict.fromkeys(filter(None, found)))

    def why_broken(self, broken: PropertyBroken, most_depth: int = MOST_DEPTH) -> Explanation:
        explainer, rule = Explainer(self.history, most_depth=most_depth), broken.rule
        trees = [explainer.explain(each, broken.time) for each in self.records_of(broken)]
        for absence in broken.absences:
            pattern = Pattern(absence.name, tuple([value_of(part, broken.bindings) for part in absence.parts]))
            trees.append(Inquiry(self.history, list(self._programs), most_depth).why_not(pattern))
        return Explanation(f"{broken.kind} {broken.name} {broken.verdict}", f"({rule.file}:{rule.line})", trees)

    def why_in_brief(self, broken: PropertyBroken) -> list[str]:
        """Nobody has asked, so it is only as deep as fits a screen."""
        for depth in _DEPTHS:
            lines = "".join(f"\n{tree}\n" for tree in self.why_broken(broken, depth).reasons).splitlines()
            if len(lines) <= _SCREEN_LINES:
                break
        return lines
