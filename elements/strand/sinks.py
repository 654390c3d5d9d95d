"""The elements that end a strand: push in, no output. Each hands the head's row to the step, which acts on it later.

All of them count towards their rule's `derived` and the step's limit.
"""

from dataclasses import dataclass
from typing import ClassVar

from elements.code import Code
from elements.expressions import Bindings
from elements.graph import Element
from elements.program import ITEMS_PER_DERIVATION, Relation
from elements.strand.match import ARGUMENT, HEAD
from elements.values import Fact, Row


@dataclass(eq=False)
class Sink(Element):
    output = None
    relation: Relation

    def process(self, bindings: Bindings) -> None:
        self.workspace.spend(self.rule, bindings[HEAD])
        self.workspace.trace(self.rule, self.action, self.relation, bindings[HEAD])
        self.take(bindings[HEAD])

    def fuse(self, code: Code) -> None:
        code.spend(code.variable(HEAD))
        code.line(self.statement(code, code.variable(HEAD)))

    action: ClassVar[str] = "derive"

    def take(self, row: Row) -> None:
        raise NotImplementedError

    def statement(self, code: Code, row: str) -> str:
        raise NotImplementedError

    def detail(self) -> str:
        return self.relation.name


class Enqueue(Sink):
    """A local event: for this round, or for a round of its own if it is serial."""

    def take(self, row: Row) -> None:
        self.workspace.accept(self.relation, row)

    def statement(self, code: Code, row: str) -> str:
        if self.relation.serial:
            return f"workspace.accept({code.constant(self.relation)}, {row})"
        return f"{code.workspace('events')}.append(({code.constant(self.relation.name)}, {row}))"

    def fuse(self, code: Code) -> None:
        row = code.variable(HEAD)
        if self.relation.name != code.next_event:
            super().fuse(code)
            return
        code.spend(row)
        code.line(f"if first or {code.workspace('events')}: {self.statement(code, row)}")
        code.line(f"else: first = {row}")


def _for_commit(code: Code, changes: str, table: Relation, row: str) -> str:
    return f"{code.workspace(changes)}.append(({code.table(table.name)}, {row})); workspace.is_plain = False"


class Insert(Enqueue):
    """A row for a local table, at the commit."""

    def statement(self, code: Code, row: str) -> str:
        return _for_commit(code, "inserts", self.relation, row)


class Delete(Sink):
    """A row to remove from a local table, at the commit."""

    action = "delete"

    def take(self, row: Row) -> None:
        self.workspace.deletes.append((self.workspace.tables[self.relation.name], row))
        self.workspace.is_plain = False

    def statement(self, code: Code, row: str) -> str:
        return _for_commit(code, "deletes", self.relation, row)


class Send(Sink):
    """A tuple that may be for another node. It leaves after the step."""

    def take(self, row: Row) -> None:
        self.workspace.route(self.rule, self.relation, row)

    def fuse(self, code: Code) -> None:
        row, local = code.variable(HEAD), (Insert if self.relation.is_table else Enqueue)(self.relation)
        message = f"(to, {code.constant(self.relation.name)}, {row}, {code.constant(code.rule)})"
        code.spend(code.variable(HEAD))
        code.line(f"to = {row}[{self.relation.location:d}]")
        code.line(f"if to == {code.workspace('address')}: {local.statement(code, row)}")
        code.line(f"else: {code.workspace('sends')}.append({message})")


class Hold(Send):
    """A tuple of a batched event, for this node or another. It waits for the end of the turn."""

    def fuse(self, code: Code) -> None:
        Sink.fuse(self, code)

    def statement(self, code: Code, row: str) -> str:
        return f"workspace.hold({code.constant(code.rule)}, {code.constant(self.relation)}, {row})"


class _SystemCall(Sink):
    method: ClassVar[str]

    def take(self, row: Row) -> None:
        getattr(self.workspace, self.method)(self.rule, *row)

    def statement(self, code: Code, row: str) -> str:
        fields = "".join(f", {row}[{position:d}]" for position in range(self.relation.arity or 0))
        return f"workspace.{self.method}({code.constant(code.rule)}{fields})"


class Emit(_SystemCall):
    """sys::emit: delivers a tuple value."""

    method = "emit"


class After(_SystemCall):
    """sys::after: sets, resets or cancels a timer when the step ends."""

    method = "after"

    def statement(self, code: Code, row: str) -> str:
        changes, general = code.workspace("timer_changes"), super().statement(code, row)
        is_sound = f"type({row}[2]) is float and {row}[2] >= 0.0 and type({row}[3]) is {code.constant(Fact)}"
        return f"{changes}.append(({code.constant(code.rule)}, {row})) if {row}[2] is None or {is_sound} else {general}"


class AfterSync(_SystemCall):
    """sys::afterSync: delivers a tuple value here, once all that has been written is on disk."""

    method = "after_sync"


class Ready(_SystemCall):
    """sys::ready: the rule's module can serve."""

    method = "ready"


class Stop(_SystemCall):
    """sys::stop: the node ends once this step's effects are performed."""

    method = "stop"


class Fail(_SystemCall):
    """sys::fail: the node ends with a message and a failing status, once this step is synced."""

    method = "stop_failing"


@dataclass(eq=False)
class Count(Element):
    """Adds to or takes from the number of ways in which a row of a view, or a match of an aggregate, is derived."""

    output = None
    target: str
    negated: bool  # The changed table is under `notin`, so an insert takes derivations away.

    def process(self, bindings: Bindings) -> None:
        self.workspace.spend(self.rule, bindings[HEAD])
        pending, row = self.workspace.pending[self.target], bindings[HEAD]
        change = -bindings[ARGUMENT] if self.negated else bindings[ARGUMENT]
        pending[row] = pending.get(row, 0) + change
        if self.target in self.workspace.tables:
            action = "derive" if change > 0 else "retract"
            self.workspace.trace(self.rule, action, self.workspace.tables[self.target].relation, row)

    def fuse(self, code: Code) -> None:
        pending, row = code.per_node(f"workspace.pending[{code.constant(self.target)}]"), code.variable(HEAD)
        code.spend(code.variable(HEAD))
        code.line(f"{pending}[{row}] = {pending}.get({row}, 0) {'-' if self.negated else '+'} argument")

    def detail(self) -> str:
        return self.target


@dataclass(eq=False)
class Collect(Element):
    """Notes a row of a recursive view for its caller, unless that knows it already."""

    output = None
    target: str
    nonlinear: bool  # The body joins the view with itself, so matches can far outnumber new rows.

    def process(self, bindings: Bindings) -> None:
        found, known = bindings[ARGUMENT]
        if bindings[HEAD] not in known:
            found[bindings[HEAD]] = bindings[HEAD]
        if self.nonlinear:
            self.workspace.budget -= 1 / ITEMS_PER_DERIVATION
            self.workspace.spend(self.rule, bindings[HEAD], 0)

    def fuse(self, code: Code) -> None:
        if self.nonlinear:
            code.charge(1 / ITEMS_PER_DERIVATION, code.variable(HEAD))
        row = code.variable(HEAD)
        code.unpack_once("argument", ("found", "known"))
        code.line(f"if {row} not in known: found[{row}] = {row}")

    def detail(self) -> str:
        return self.target
