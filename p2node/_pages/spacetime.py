"""A space-time diagram of a recorded run: a line for each node, and an arrow for each message, in their order."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from elements.runtime.shipping import ROWS
from p2node._lineage.history import Record
from p2node._lineage.lineage import Lineage
from p2node._lineage.terms import written
from p2node._lineage.why import Explainer, Explanation, ancestors
from p2node._simulation.broken import PropertyBroken
from p2node._simulation.recorder import Happening, Message

MOST_NODES = 12
MOST_MESSAGES = 300  # Of a run that breaks no property. A longer one is not worth running again.
MOST_MOMENTS = 600  # The last are drawn.
_MOST_LINES = 60  # Of a message's tree.
_MARGIN, _LINES_WIDTH, _LEAST_GAP, _ROW = 44, 220, 30, 20
_LABELS_WIDTH, _LABEL_CHARACTERS = 320, 48


class _Moment(NamedTuple):
    time: float
    kind: str  # That of a Happening, or action, or row for one that breaks the property.
    node: str
    text: str = ""
    message: Message | None = None
    records: Sequence[Record] = ()


@dataclass
class _Mark:
    """Something drawn at one height. An arrow begins further up, unless that part is left out."""

    kind: str
    x: float  # 0 for what is on no one node.
    y: float
    label: str
    start: tuple[float, float] | None = None
    tree: Explanation | None = None
    records: Sequence[Record] = ()
    causes: list[int] = field(default_factory=list)  # The marks that it rests on.


class SpaceTime:
    def __init__(self, lineage: Lineage, nodes: Sequence[str]) -> None:
        self._lineage, self._history = lineage, lineage.history
        self._gap = max(_LINES_WIDTH / len(nodes), _LEAST_GAP)
        self._edge = round(_MARGIN + self._gap * len(nodes))  # The labels stand to the right of it.
        self._xs = {node: round(_MARGIN + self._gap * (place + 0.5), 1) for place, node in enumerate(nodes)}
        self._moments: deque[_Moment] = deque()
        self._left_out = 0
        self._down_at_first: set[str] = set()

    def hear(self, happening: Happening) -> None:
        time, kind, node, text, message = happening
        records = self._history.behind(message.name, message.fields, node) if message and kind == "send" else ()
        self._moments.append(_Moment(time, kind, node, text, message, records))
        if len(self._moments) > MOST_MOMENTS:
            self._left_out += 1
            first = self._moments.popleft()
            if first.kind == "fault" and first.text.startswith("crash "):
                self._down_at_first.add(first.node)
            elif first.kind == "fault" and first.text.startswith("restart "):
                self._down_at_first.discard(first.node)

    def _arrow(self, moment: _Moment, y: float, sent: _Moment | None, start_y: float) -> _Mark:
        message = moment.message
        assert message
        label = written(message.name, message.fields, None)  # The names of its fields would leave no room for them.
        if is_hidden := message.name == ROWS or "~" in message.name:
            label = f"matches of {message.rule.label}" if message.rule else "a copy of the views' rows"
        x = self._xs[message.sender]
        end = self._xs.get(message.receiver, x + self._gap / 2)
        records, explainer = sent.records if sent else (), Explainer(self._history, _MOST_LINES)
        trees = [explainer.explain(each, sent.time) for each in records[:_MOST_LINES] if sent]
        fate = {"drop": f"dropped: {moment.text}", "send": "still in flight"}.get(moment.kind, "")
        if is_hidden:
            trees = [reason for each in trees for reason in each.reasons]
        tree = trees[0] if len(trees) == 1 and not is_hidden else Explanation(label, fate, trees)
        end = end if moment.kind == "receive" else end - (end - x) * 0.2
        return _Mark(moment.kind, end, y, label, (x, start_y), tree, records)

    def _timeline(self, broken: PropertyBroken | None) -> list[_Moment]:
        rows = self._lineage.records_of(broken) if broken else []
        first = self._moments[0].time if self._left_out else 0.0
        marked = [_Moment(each.arrived or 0.0, "row", each.home, records=[each]) for each in rows]
        return sorted([*self._moments, *(each for each in marked if each.time >= first)], key=lambda each: each.time)

    def _marks(self, broken: PropertyBroken | None) -> tuple[list[_Mark], dict[float, str]]:
        """And the time to write at each height."""
        marks: list[_Mark] = []
        times: dict[float, str] = {}
        in_flight: dict[int, tuple[_Moment, float]] = {}
        y, step_y, step, last_time = 0.0, 0.0, None, ""
        for moment in self._timeline(broken):
            if moment.kind != "send" or step != (moment.node, moment.time):  # A step's sends leave from one point.
                y += _ROW
                if moment.kind != "drop":
                    step, step_y = (moment.node, moment.time), y
            if last_time != (last_time := f"{moment.time:.3f}"):
                times[y] = last_time
            if moment.kind == "send":
                in_flight[id(moment.message)] = moment, step_y
            elif moment.message:
                marks.append(self._arrow(moment, y, *in_flight.pop(id(moment.message), (None, y - _ROW))))
            elif moment.kind == "row":
                tree = Explainer(self._history).explain(moment.records[0])
                marks.append(_Mark("row", self._xs[moment.node], y, tree.text, None, tree, moment.records))
            else:
                marks.append(_Mark(moment.kind, self._xs.get(moment.node, 0), y, moment.text))
        for sent, start_y in in_flight.values():
            marks.append(self._arrow(sent, y := y + _ROW, sent, start_y))
        if broken:
            tree, records = self._lineage.why_broken(broken), self._lineage.records_of(broken)
            marks.append(_Mark("broken", 0, y + 1.5 * _ROW, tree.text, None, tree, records))
            times[marks[-1].y] = f"{broken.time:.3f}"
        return marks, times

    def _outages(self, marks: Sequence[_Mark], height: float) -> list[tuple[float, float, float]]:
        """Where a node is down or paused: x, and from and to which y."""
        since = {self._xs[node]: 0.0 for node in self._down_at_first}
        outages = []
        for mark in (each for each in marks if each.kind == "fault"):
            verb = mark.label.partition(" ")[0]
            if verb in ("crash", "pause"):
                since.setdefault(mark.x, mark.y)
            elif verb in ("restart", "resume") and mark.x in since:
                outages.append((mark.x, since.pop(mark.x), mark.y))
        return outages + [(x, y, height) for x, y in since.items()]

    def drawing(self, broken: PropertyBroken | None) -> dict[str, Any]:
        """What the template needs."""
        marks, times = self._marks(broken)
        height = (marks[-1].y if marks else 0) + _ROW
        places = {record: place for place, mark in reversed([*enumerate(marks)]) for record in mark.records}
        for mark in marks:
            mark.causes = sorted({places[each] for each in ancestors(mark.records) if each in places})
        return {
            "width": self._edge + _LABELS_WIDTH,
            "edge": self._edge,
            "characters": _LABEL_CHARACTERS,
            "margin": _MARGIN,
            "height": height,
            "nodes": self._xs,
            "times": times,
            "marks": marks,
            "outages": self._outages(marks, height),
            "left_out": self._left_out,
            "trees": [mark.tree and {"lines": list(mark.tree.parts()), "causes": mark.causes} for mark in marks],
        }
