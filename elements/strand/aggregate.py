"""Scope and Aggregate: push in, push out. A pair around the part of a strand that finds one event's matches.

Aggregate collects the matches. When Scope's push has returned there are no more, and Aggregate emits a head row for
each group.
"""

from dataclasses import dataclass, field

from elements.aggregates import FOLDS, Grouping
from elements.code import Code
from elements.expressions import Bindings, Expression, MakeList, Variable
from elements.graph import FAILED, Element
from elements.program import ITEMS_PER_DERIVATION
from elements.strand.match import HEAD
from elements.values import Row


class Scope(Element):
    def process(self, bindings: Bindings) -> None:
        end = self.downstream
        while not isinstance(end, Aggregate):
            end = end.downstream
        end.matches = []
        self.emit(bindings)
        end.finish(bindings)

    def fuse(self, code: Code) -> None:
        code.line("matches = []")
        code.mark()
        code.once()


def _close_scope(code: Code) -> None:
    code.close()
    code.line(f"workspace.budget -= len(matches) // {ITEMS_PER_DERIVATION:d}")


@dataclass(eq=False)
class Aggregate(Element):
    grouping: Grouping
    fields: tuple[Expression, ...]  # The head, with each aggregate's argument in its place.
    template: tuple[Expression, ...] | None  # The head as far as the event binds it, if that is the whole group.
    matches: list[Row] = field(default_factory=list)

    def process(self, bindings: Bindings) -> None:
        match = self.evaluate(MakeList(self.fields), bindings)
        if match is not FAILED:
            self.matches.append(match)

    def finish(self, bindings: Bindings) -> None:
        matches, self.matches, random = self.matches, [], self.workspace.random
        self.workspace.budget -= len(matches) // ITEMS_PER_DERIVATION
        template = self.template and self.evaluate(MakeList(self.template), bindings)
        if template is FAILED:
            return
        try:
            rows = (
                [self.grouping.fold_group(template, matches, random)]
                if template
                else self.grouping.fold(matches, random)
            )
        except OverflowError as error:
            self.workspace.fail(self.rule, error)
            return
        for row in rows:
            self.emit(bindings | {HEAD: row})

    def fuse(self, code: Code) -> None:
        (position, kind), *others = self.grouping.kinds
        if self.template and not others and not self.grouping.carried and kind in FOLDS:
            self._fuse_one_value(code, self.template, position, kind)
            return
        code.line(f"matches.append({code.value(MakeList(self.fields))})")
        _close_scope(code)
        grouping, random = code.constant(self.grouping), code.workspace("random")
        template = self.template and code.value(MakeList(self.template))
        with code.guarded():
            rows = f"[{grouping}.fold_group({template}, matches, {random})]" if template else None
            code.line(f"results = {rows or f'{grouping}.fold(matches, {random})'}")
        code.loop(code.variable(HEAD), "results")

    def _fuse_one_value(self, code: Code, template: tuple[Expression, ...], position: int, kind: str) -> None:
        """The common case needs no groups, and no row for each match."""
        code.keep("matches", self.fields[position])
        _close_scope(code)
        with code.guarded():
            code.line(f"{code.variable('$result')} = {code.constant(FOLDS[kind])}(matches)")
        code.assign(
            code.variable(HEAD), MakeList((*template[:position], Variable("$result"), *template[position + 1 :]))
        )

    def detail(self) -> str:
        return ", ".join(f"{kind}<{self.fields[position]}>" for position, kind in self.grouping.kinds)
