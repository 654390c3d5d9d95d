"""What became of a timer that a rule set."""

from elements.strand.match import HEAD
from elements.strand.sinks import After
from p2node._lineage.history import Attempt, History
from p2node._lineage.terms import written


def timer_fate(history: History, end: After, attempt: Attempt) -> str:
    """The words that follow "set a timer"."""
    name, row = end.relation.name, attempt.bindings[HEAD]
    text = f": {written(name, row, None)}"
    if not isinstance(delay_s := row[2], int | float):
        return text
    due = attempt.time + delay_s
    fates = [(time, "lost in the crash") for time, node in history.crashes if node == attempt.node]
    for each in history.records:
        if each.name == name and each.row[:2] == row[:2] and each.rule and each.rule.module == end.rule.module:
            fates.append((each.time, f"{'cancelled' if each.row[2] is None else 'set anew'} by {each.rule.label}"))
    if first := min((fate for fate in fates if attempt.time < fate[0] < due), default=None):
        return f"{text}, which was {first[1]} at {first[0]:.3f}"
    return f"{text}, which is due at {due:.3f}" if due > history.now() else text
