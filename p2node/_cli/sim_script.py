"""The actions of `p2node sim --at`. All are checked before anything runs."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from elements.errors import Error
from elements.program import Program, Relation
from elements.runtime.workspace import misfit
from elements.suggestions import did_you_mean
from elements.values import brief
from overlog import parse_tuple, tuple_variables
from p2node._cli.sim_run import NarratedSimulation
from p2node._simulation.faulting import MAX_CLOCK_OFFSET_S

_FORMS = {
    "crash": "10 crash n3",
    "restart": "10 restart n3",
    "wipe": "10 wipe n3",
    "pause": "10 pause n3",
    "resume": "10 resume n3",
    "cut": "10 cut n1 n2",
    "clock": "10 clock n3 -3600",
    "partition": "10 partition n1,n2 n3,n4",
    "heal": "10 heal",
    "loss": "10 loss 0.01",
    "send": '10 send ping(@"n1", 7)',
    "delete": '10 delete link(@"n1", "n2")',
}


class Action(NamedTuple):
    time: float
    text: str
    perform: Callable[[NarratedSimulation], None]


def follow_script(run: NarratedSimulation, actions: Sequence[Action], until_s: float) -> None:
    for action in actions:
        run.run_to(action.time)
        run.note_action(action.text)
        action.perform(run)
    run.run_to(until_s)


def find_relation(program: Program, name: str, *, is_table: bool = False) -> Relation:
    relation = program.relations.get(name)
    if relation and (relation.is_table or not is_table):
        return relation
    if relation:
        raise Error(f"{name} is an event, so it is never stored")
    known = [r.name for r in program.relations.values() if "~" not in r.name and (r.is_table or not is_table)]
    private = [other for other in known if other.endswith(f"::{name}")]
    hint = f"Did you mean {' or '.join(private)}?" if private else did_you_mean(name, known)
    raise Error(f"the rules have no {'table' if is_table else 'relation'} {name}. {hint or ''}".strip())


def _number(text: str, what: str, most: float, least: float = 0) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not least <= number <= most or number == math.inf:
        raise Error(f"{text!r} is not {what}")
    return number


def time_of(text: str) -> float:
    return _number([*text.split(), ""][0], "a time in seconds; an action is like '10 crash n3'", math.inf)


def _each(method: Callable[[NarratedSimulation, str], None], addresses: Sequence[str], run: NarratedSimulation) -> None:
    for address in addresses:
        method(run, address)


@dataclass(frozen=True)
class Script:
    program: Program
    addresses: Sequence[str]
    _down: set[str] = field(default_factory=set)

    def parse(self, text: str) -> Action:
        """Call it for each action in the order of their times."""
        time, (_, verb, rest) = time_of(text), [*text.split(maxsplit=2), "", ""][:3]
        if verb not in _FORMS:
            raise Error(f"the action must be one of {', '.join(_FORMS)}. {did_you_mean(verb, _FORMS) or ''}".strip())
        if bool(rest.strip(" ,|")) == (verb == "heal"):
            raise Error(f"{verb} is like '{_FORMS[verb]}'")
        return Action(time, f"{verb} {rest}".strip(), self._action(verb, rest.strip()))

    def _action(self, verb: str, rest: str) -> Callable[[NarratedSimulation], None]:
        match verb:
            case "crash" | "restart" | "wipe" | "pause" | "resume":
                nodes = self._nodes(rest)
                self._follow(verb, nodes)
                return partial(_each, getattr(NarratedSimulation, verb), nodes)
            case "cut":
                ends = self._nodes(re.sub("-?>", " ", rest, count=1))
                if len(ends) != 2 or ends[0] == ends[1] or re.search(r"^-?>|>$", rest):
                    raise Error("cut is like '10 cut n1 n2', or for one way '10 cut n1 > n2'")
                return lambda run: run.cut(*ends, one_way=">" in rest)
            case "clock":
                *names, amount = rest.split()
                offset_s = _number(amount, "an offset in seconds", MAX_CLOCK_OFFSET_S, least=-MAX_CLOCK_OFFSET_S)
                if not (nodes := self._nodes(" ".join(names))):
                    raise Error(f"clock is like '{_FORMS[verb]}'")
                return partial(_each, lambda run, address: run.set_clock(address, offset_s), nodes)
            case "partition":
                groups = self._groups(rest)
                return lambda run: run.partition(*groups)
            case "loss":
                chance = _number(rest, "a chance from 0 to 1", 1)
                return lambda run: setattr(run, "loss", chance)
            case "send" | "delete":
                return self._tuple(rest, is_delete=verb == "delete")
        return NarratedSimulation.heal

    def _follow(self, verb: str, nodes: Sequence[str]) -> None:
        if verb == "crash":
            self._down.update(nodes)
        elif verb == "restart":
            self._down.difference_update(nodes)
        elif verb == "wipe" and (up := set(nodes) - self._down):
            raise Error(f"{min(up)} is up then: crash it before you wipe it")

    def _node(self, address: object) -> str:
        if not isinstance(address, str) or address not in self.addresses:
            raise Error(f"there is no node {brief(address)}: the nodes are n1 to {self.addresses[-1]}")
        return address

    def _nodes(self, text: str) -> list[str]:
        return [self._node(address) for address in text.replace(",", " ").split()]

    def _groups(self, text: str) -> list[list[str]]:
        parts = text.split("|") if "|" in text else re.sub(r"\s*,\s*", ",", text).split()
        groups = [self._nodes(part) for part in parts]
        seen: set[str] = set()
        for group in groups:
            if twice := seen.intersection(group):
                raise Error(f"{min(twice)} is in two groups")
            seen.update(group)
        return groups

    def _tuple(self, text: str, *, is_delete: bool) -> Callable[[NarratedSimulation], None]:
        fact = parse_tuple(text, {"Node": self.addresses[0], "Client": "Client"}, self.program.shapes)
        relation = find_relation(self.program, fact.name, is_table=is_delete)
        if problem := misfit(relation, fact.fields) or (
            relation.shape and relation.shape.misfit_of_fields(fact.fields)
        ):
            raise Error(problem)
        address = self._node(fact.fields[relation.location])

        def perform(run: NarratedSimulation) -> None:
            client = run.client(address) if "Client" in tuple_variables(text) else None
            fields = parse_tuple(text, {"Node": self.addresses[0], "Client": client}, self.program.shapes).fields
            (run.delete if is_delete else run.send)(fact.name, *fields, at=address)

        return perform
