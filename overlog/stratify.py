"""Orders the views, so that each is brought up to date after those that it reads."""

from collections.abc import Sequence

from overlog.cycles import components
from overlog.errors import RuleError
from overlog.syntax import Clause


def stratify(clauses: Sequence[Clause]) -> list[tuple[str, ...]]:
    """The heads of the maintained clauses, grouped where they are recursive."""
    maintained = [clause for clause in clauses if clause.maintained]
    heads = dict.fromkeys(clause.head.name for clause in maintained)
    edges = [(atom.name, clause.head.name) for clause in maintained for atom in clause.atoms if atom.name in heads]
    strata = components(heads, edges)
    stratum_of = {name: stratum for stratum in strata for name in stratum}
    for clause in maintained:
        cycle = stratum_of[clause.head.name]
        for atom in clause.atoms:
            if atom.name in cycle and (atom.negated or clause.aggregates):
                through = f"notin {atom.name}" if atom.negated else f"an aggregate over {atom.name}"
                view = clause.head.name.partition("~")[0]
                through = "an aggregate in its body" if "~" in atom.name and "~" in clause.head.name else through
                message = f"the view {view} is unstratified: it depends on itself through {through}"
                hint = f"The cycle is {', '.join(cycle)}. Break it with an event, such as {atom.name}#insert."
                hint = "Break the cycle with an event, such as an #insert." if "~" in atom.name else hint
                raise RuleError(atom.position, message, hint)
    return strata
