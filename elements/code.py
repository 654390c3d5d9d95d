"""The source of one fused function, as the elements of its strands write it.

No name or value from a rule file enters the text. Variables are numbered, and everything else is a numbered
constant that lives in the function's globals.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from elements.expressions import Expression, MakeList

if TYPE_CHECKING:
    from elements.program import Rule, Strand


class Code:
    rule: Rule

    def __init__(self, *, is_batch: bool) -> None:
        self.is_batch = is_batch  # The function takes many rows, and has one strand.
        self.constants: dict[str, Any] = {}
        self.setup: dict[str, str] = {}  # Expressions that are evaluated once for each node, and their names.
        self.lines: list[str] = []
        self.shared: dict[str, str] = {}  # What all the strands of an event need from its row, and the names for it.
        self.next_event: str | None = None  # The event whose strands come next in this function.
        self.depth = 0
        self.deepest = 0
        self._constant_names: dict[int, str] = {}
        self._marks: list[int] = []
        self._variables: dict[str, str] = {}
        self._temporaries = 0
        self._drops: list[str] = []  # For each open block, the statement that drops the current bindings.

    def take_lines(self) -> list[str]:
        """Those written since the last call, after what they share."""
        lines = [*(f"{names} = {source}" for source, names in self.shared.items()), *self.lines]
        self.lines, self.shared = [], {}
        return lines

    def source(self, functions: dict[str, list[str]]) -> str:
        """Of `bind`, which returns these functions for one node. They are given as signature and lines."""
        lines = ["def bind(workspace, clock):"]
        # As defaults, since each cell of a closure is one more place to fetch from memory.
        per_node = "".join(f", {name}={source}" for source, name in self.setup.items())
        for signature, body in functions.items():
            lines.append(f"    def {signature[:-1]}, workspace=workspace{per_node}):")
            lines += [f"        {line}" for line in body]
        return "\n".join([*lines, f"    return {', '.join(signature.partition('(')[0] for signature in functions)}"])

    def load(self, source: str, file: str) -> Callable[..., Any]:
        namespace = dict(self.constants)
        exec(compile(source, file, "exec"), namespace)
        bind: Callable[..., Any] = namespace["bind"]
        return bind

    @contextmanager
    def strand(self, rule: Rule) -> Iterator[None]:
        """A block for one strand, which dropping its last bindings leaves."""
        self.rule, self._variables = rule, {}
        self.mark()
        if self.is_batch:
            self.loop("row", "rows")
        else:
            self.once()
        yield
        self.close()

    def constant(self, value: Any) -> str:
        if value is None:
            return "None"
        name = self._constant_names.setdefault(id(value), f"k{len(self.constants)}")
        self.constants[name] = value
        return name

    def variable(self, name: str) -> str:
        return self._variables.setdefault(name, f"v{len(self._variables)}")

    def bind_row(self, names: Sequence[str | None]) -> None:
        """Bind variables to the fields of the strand's own tuple, which an event unpacks once for all its strands."""
        fields = [f"f{position}" for position in range(len(names))]
        if self.is_batch:
            self.line(f"{', '.join(fields)}, = row")
        else:
            self.unpack_once("row", fields)
        self._variables.update({name: field for name, field in zip(names, fields, strict=True) if name})

    def unpack_once(self, parameter: str, names: Sequence[str]) -> None:
        self.shared[parameter] = ", ".join(names) + ","

    def about(self, name: str, template: str) -> str:
        """Source for something of a variable that cannot fail. For an event's field, all strands share the result."""
        source = template.format(variable := self.variable(name))
        if self.is_batch or not variable.startswith("f"):
            return f"({source})"
        return self.shared.setdefault(source, f"s{len(self.shared)}")

    def temporary(self) -> str:
        self._temporaries += 1
        return f"t{self._temporaries}"

    def per_node(self, source: str) -> str:
        return self.setup.setdefault(source, f"n{len(self.setup)}")

    def workspace(self, attribute: str) -> str:
        return self.per_node(f"workspace.{attribute}")

    def run_counter(self, strands: Sequence[Strand]) -> str:
        rules = self.constant(tuple([each.rule.number for each in strands]))
        return f"{self.workspace('counts')}[{self.workspace(f'run_counter({rules})')}]"

    def table(self, name: str, attribute: str = "") -> str:
        return self.per_node(f"workspace.tables[{self.constant(name)}]{attribute}")

    @property
    def drop(self) -> str:
        return self._drops[-1]

    def line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    def require(self, condition: str) -> None:
        self.line(f"if not {condition}: {self.drop}")

    def loop(self, target: str, items: str) -> None:
        """What follows runs once for each item, up to the next `close`."""
        self._open(f"for {target} in {items}:", "continue")

    def once(self) -> None:
        """Bindings that are dropped from here to the next `close` skip only that far."""
        self._open("while True:", "break")

    def _open(self, header: str, drop: str) -> None:
        self.line(header)
        self._drops.append(drop)
        self.depth += 1
        self.deepest = max(self.deepest, self.depth)

    def mark(self) -> None:
        self._marks.append(self.depth)

    def close(self) -> None:
        """End the blocks opened since the last `mark`."""
        for _ in range(self.depth - self._marks.pop()):
            if self._drops.pop() == "break":
                self.line("break")
            self.depth -= 1

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """A failure in the lines written inside is reported, and drops the bindings."""
        self.line("try:")
        self.depth += 1
        yield
        self.depth -= 1
        self.line("except Exception as error:")
        self.line(f"    workspace.fail({self.constant(self.rule)}, error); {self.drop}")

    def assign(self, target: str, expression: Expression) -> None:
        if expression.can_fail():
            with self.guarded():
                self.line(f"{target} = {expression.source(self)}")
        else:
            self.line(f"{target} = {expression.source(self)}")

    def value(self, expression: Expression) -> str:
        """Source for the expression's value that cannot fail."""
        if not expression.can_fail():
            return expression.source(self)
        name = self.temporary()
        self.assign(name, expression)
        return name

    def keep(self, values: str, expression: Expression) -> None:
        """Add the expression's value to a list, unless it is null."""
        if isinstance(expression, MakeList):
            self.line(f"{values}.append({self.value(expression)})")
        else:
            self.assign("value", expression)
            self.line(f"if value is not None: {values}.append(value)")

    def spend(self, row: str) -> None:
        """Count one derivation, for the rule and against the step's limit."""
        self.line(f"{self.workspace('counts')}[{self.rule.number:d}] += 1")
        self.charge(1, row)

    def charge(self, derivations: float, row: str) -> None:
        self.line(f"workspace.budget -= {derivations}")
        self.line(f"if workspace.budget < 0: workspace.overdraw({self.constant(self.rule)}, {row})")
