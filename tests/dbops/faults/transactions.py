"""A client's transaction, driven by the simulator's events so that it overlaps with faults and with others."""

import p2node
from elements.values import Fact
from p2node._client.progress import DEFAULT_TIMEOUT_S
from p2node._client.statement import Statement
from p2node._errors import error_named

VANISH = object()
_T = 1  # It has a connection to itself.
_CRASH_NOTICED_S = 0.25


class Undone(Exception):
    """The client rolled back, or vanished."""


class Transaction:
    """Each step is a statement, a pause in seconds, or VANISH. It ends as a Pending does, with rows for each statement.

    A statement is its text, or (text, parameters). One that breaks a constraint has no rows, and the transaction
    goes on.
    """

    def __init__(self, sim, node, steps):
        self.done, self.error, self.rows = False, None, []
        self.started, self.finished = sim.now, None
        self._clock, self._steps, self._channel = sim._clock, iter(steps), sim._dial(node)
        self._id, self._statement, self._deadline = _T, None, None
        self._channel.on_arrival = self._take
        self._advance()
        self._watch()

    def _advance(self):
        if self.done:
            return
        self._statement, step = None, next(self._steps)
        if step is VANISH or self._channel.is_broken:
            self._finish(Undone())
        elif isinstance(step, str | tuple):
            sql, parameters = (step, ()) if isinstance(step, str) else step
            self._id, self._statement = self._id + 1, Statement(sql, [parameters])
            self._deadline = self._clock.now + DEFAULT_TIMEOUT_S
            self._send("p2Step", self._id, sql, self._statement.packed, False, DEFAULT_TIMEOUT_S - 1, (), not self.rows)
        else:
            self._clock.at(self._clock.now + step, self._advance)

    def _send(self, name, *fields):
        self._channel.send(Fact(name, (self._channel.node, self._channel.address, _T, *fields)))

    def _take(self, fact):
        if fact.name == "p2Busy":
            return
        about, fields, statement = fact.fields[1], fact.fields[2:], self._statement
        assert about == _T or (about == self._id and statement), f"a stray reply: {fact}"
        if fact.name == "p2Failed" and (about == _T or fields[0] != "IntegrityError" or statement.sql == "COMMIT"):
            self._finish(error_named(*fields))
        elif fact.name == "p2Columns":
            statement.batches.clear()
        elif fact.name == "p2Rows":
            statement.batches.append(fields[0])
            self._send("p2More")
        elif statement.sql in ("COMMIT", "ROLLBACK"):
            self._finish(None if statement.sql == "COMMIT" else Undone())
        else:
            self.rows.append([row for _ in range(len(statement.batches)) for row in statement.take_batch()])
            self._advance()

    def _watch(self):
        if self.done:
            return
        if self._channel.is_broken or (self._statement and self._clock.now >= self._deadline):
            is_in_doubt = self._statement and self._statement.sql == "COMMIT"
            self._finish((p2node.OutcomeUnknown if is_in_doubt else p2node.Unavailable)("no answer"))
        else:
            self._clock.at(self._clock.now + _CRASH_NOTICED_S, self._watch)

    def _finish(self, error):
        self.done, self.error, self.finished = True, error, self._clock.now
        self._channel.close()
