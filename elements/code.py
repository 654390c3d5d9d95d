"""The source of one fused function, as the elements of its strands write it.

No name or value from a rule file enters the text. Variables are numbered, and everything else is a numbered
constant that lives in the function's globals.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from elements.expressions import Expression
    from elements.program import Rule


class Code:
    rule: Rule

    def __init__(self) -> None:
        self.constants: dict[str, Any] = {}
        self.setup: dict[str, str] = {}  # Expressions that are evaluated once for each node, and their names.
        self.lines: list[str] = []
        self.depth = 0  # Every open block is a loop, so `continue` drops the current bindings.
        self.deepest = 0
        self._constant_names: dict[int, str] = {}
        self._marks: list[int] = []
        self._variables: dict[str, str] = {}
        self._temporaries = 0
        self._runs_once = False

    @contextmanager
    def strand(self, rule: Rule, *, for_each_row: bool) -> Iterator[None]:
        """A block for one strand, which dropping its last bindings leaves."""
        self.rule, self._variables, self._runs_once = rule, {}, not for_each_row
        self.line("for row in rows:" if for_each_row else "while True:")
        self.depth = 1
        self.line(f"{self.workspace('runs')}[{rule.number:d}] += 1")
        yield
        self.depth = 1
        if self._runs_once:
            self.line("break")
        self.depth = 0

    def constant(self, value: Any) -> str:
        if value is None:
            return "None"
        name = self._constant_names.setdefault(id(value), f"k{len(self.constants)}")
        self.constants[name] = value
        return name

    def variable(self, name: str) -> str:
        return self._variables.setdefault(name, f"v{len(self._variables)}")

    def temporary(self) -> str:
        self._temporaries += 1
        return f"t{self._temporaries}"

    def per_node(self, source: str) -> str:
        return self.setup.setdefault(source, f"n{len(self.setup)}")

    def workspace(self, attribute: str) -> str:
        return self.per_node(f"workspace.{attribute}")

    def table(self, name: str, attribute: str = "") -> str:
        return self.per_node(f"workspace.tables[{self.constant(name)}]{attribute}")

    @property
    def drop(self) -> str:
        return "break" if self._runs_once and self.depth == 1 else "continue"

    def line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    def require(self, condition: str) -> None:
        self.line(f"if not {condition}: {self.drop}")

    def loop(self, target: str, items: str) -> None:
        """What follows runs once for each item, up to the next `close`."""
        self.line(f"for {target} in {items}:")
        self.depth += 1
        self.deepest = max(self.deepest, self.depth)

    def mark(self) -> None:
        self._marks.append(self.depth)

    def close(self) -> None:
        """End the loops opened since the last `mark`."""
        self.depth = self._marks.pop()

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

    def spend(self, row: str) -> None:
        """Count one derivation, for the rule and against the step's limit."""
        self.line(f"{self.workspace('derived')}[{self.rule.number:d}] += 1")
        self.charge(1, row)

    def charge(self, derivations: float, row: str) -> None:
        self.line(f"workspace.budget -= {derivations}")
        self.line(f"if workspace.budget < 0: workspace.overdraw({self.constant(self.rule)}, {row})")
