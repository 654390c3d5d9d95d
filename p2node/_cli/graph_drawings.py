"""Two views of a compiled program: the elements that run, and the rules as their author wrote them."""

from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise
from random import Random

from elements.expressions import MakeFact, MakeList
from elements.graph import Element, Port
from elements.program import Program, Role, Rule, Strand
from elements.runtime.effects import Effects
from elements.runtime.wiring import UnfusedWiring
from elements.runtime.workspace import Identity, Workspace
from elements.strand.antijoin import AntiJoin
from elements.strand.branch import Branch
from elements.strand.project import Project
from elements.strand.sinks import After, AfterSync, Delete, Emit, Send, Sink
from elements.strand.stage import Stage
from elements.values import ID
from p2node._cli.graph_formats import Drawing


def element_graph(program: Program, rules: Collection[Rule]) -> Drawing:
    workspace = Workspace(program, Identity("", ID(), ""), Random(0), Effects())
    wiring = UnfusedWiring(workspace, set(), lambda name, row: None)
    owners = {
        element: strand.rule for strand, chain in wiring.strands.items() for each in chain for element in each.walk()
    }
    drawing = Drawing()

    def node(element: Element) -> str:
        return drawing.node(element, f"{type(element).__name__}\n{element.detail()}", "box", owners.get(element))

    for source, target, label in wiring.graph.edges:
        if target not in owners or owners[target] in rules:
            drawing.edge(node(source), node(target), label, "pull" if source.output is Port.PULL else "push")
    for element, rule in owners.items():
        for source, target in pairwise((element, *element.inner)) if rule in rules else ():
            drawing.edge(node(source), node(target), "inner" if source is element else "", "push")
    for strand, elements in wiring.strands.items():
        if strand.role is not Role.EVENT and strand.rule in rules:  # The commit runs these, with a table's changes.
            table = drawing.node(strand.trigger, strand.trigger, "table")
            drawing.edge(table, node(elements[0]), strand.role.value, "push")
    return drawing


def _as_written(program: Program, name: str) -> str | None:
    """The author's name for a relation, or None for one that only carries a rule's bindings between nodes."""
    name = name.partition("#")[0]
    if name.startswith("periodic~"):
        return name
    name = next((each.name for each in program.relations.values() if each.annotated_in == name), name)
    return None if "~" in name else name


def _outputs(program: Program, strand: Strand, chain: Sequence[Element]) -> Iterator[tuple[str, str]]:
    """Each relation that this chain of a strand's elements writes, and how."""
    for element in chain:
        if isinstance(element, Branch):
            yield from _outputs(program, strand, element.inner)
    last = chain[-1]
    if isinstance(last, Stage):
        yield from ((relation.name, "") for relation in [*last.definition.outputs, last.definition.fault] if relation)
    elif isinstance(last, Emit | After | AfterSync):
        project = chain[-2]
        head = project.expression if isinstance(project, Project) else None
        carried = head.parts[-1] if isinstance(head, MakeList) else None
        yield (carried.name, last.relation.name) if isinstance(carried, MakeFact) else (last.relation.name, "")
    elif isinstance(last, Sink):
        yield last.relation.name, "delete" if isinstance(last, Delete) else ""
    else:
        heads = {each.name: each.head for stratum in program.strata for each in stratum.aggregates}
        yield heads.get(strand.target, strand.target), ""


def rule_graph(program: Program, rules: Collection[Rule]) -> Drawing:
    drawing = Drawing()
    periods = {periodic.event: f"periodic {periodic.period_s:g} s" for periodic in program.periodics}
    remote = {strand.rule for strand in program.strands for each in strand.walk() if isinstance(each, Send | Emit)}
    remote.update(shipment.rule for shipment in program.shipments)

    triggers = {(each.rule, each.trigger.partition("#")[0]) for each in program.strands if each.role is Role.EVENT}

    def relation(name: str) -> str:
        is_table = name in program.relations and program.relations[name].is_table
        fields = f"\n{', '.join(program.shapes[name].fields)}" if name in program.shapes else ""
        return drawing.node(name, periods.get(name, name) + fields, "table" if is_table else "event")

    for strand in program.strands:
        rule, written = strand.rule, program.relations.get(strand.target)
        if rule not in rules or strand.role is Role.CHECK or (written and written.annotated_in == strand.trigger):
            continue
        box = drawing.node(rule, f"{rule.label}\n{rule.file}:{rule.line}", "box")
        negated = {each.lookup.relation.name for each in strand.walk() if isinstance(each, AntiJoin)}
        is_event = strand.role is Role.EVENT
        if is_event and (name := _as_written(program, strand.trigger)):
            drawing.edge(relation(name), box, strand.trigger.partition("#")[2], "heavy")
        for table in strand.reads if is_event else (strand.trigger, *strand.reads):
            if (table in negated or (rule, table) not in triggers) and (name := _as_written(program, table)):
                drawing.edge(relation(name), box, "notin" if table in negated else "")
        for output, how in _outputs(program, strand, strand.elements):
            if name := _as_written(program, output):
                drawing.edge(box, relation(name), how, "dashed" if rule in remote else "plain")
    return drawing
