"""Runs the passes in order."""

import os
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from elements.graph import Graph
from elements.program import (
    DEFAULT_MAX_DERIVATIONS,
    MaintainedAggregate,
    Periodic,
    Program,
    Properties,
    Role,
    Strand,
    Stratum,
)
from elements.strand.stage import Stage, StageDefinition
from overlog import lint
from overlog.check import Relations, check
from overlog.declarations import Declarations, StageStatement, read_declarations
from overlog.errors import Position, RuleError
from overlog.folds import without_folds
from overlog.localize import Localizer
from overlog.modules import Modules
from overlog.parse import parse
from overlog.plan import Planner
from overlog.preprocess import Preprocessor
from overlog.properties import Observer
from overlog.provenance import annotate_cycles
from overlog.schema import Schema
from overlog.sources import Source
from overlog.stratify import stratify
from overlog.syntax import Clause


def _stage_strands(stage: StageStatement, relations: Relations, positions: Mapping[str, Position]) -> list[Strand]:
    outputs = tuple([relations[name] for name in stage.outputs])
    fault = relations[stage.fault] if stage.fault else None
    if fault and (fault.arity not in (None, 3) or fault.location):
        raise RuleError(positions[fault.name], f"a stage's fault has the fields {fault.name}(@Node, Event, Reason)")
    shapes = {str(shape): shape for name in stage.inputs if (shape := relations[name].shape)}
    definition = StageDefinition(stage.rule, stage.element, stage.inputs, outputs, fault, shapes)
    return [Strand(stage.rule, Role.EVENT, name, (Stage(definition, name),)) for name in stage.inputs]


def _plan(clauses: Sequence[Clause], relations: Relations) -> tuple[list[Strand], list[Stratum]]:
    groups = stratify(clauses)
    group_of = {name: group for group in groups for name in group}
    for name in group_of:
        relations[name] = replace(relations[name], derived=relations[name].is_table)
    strands: list[Strand] = []
    aggregates: list[MaintainedAggregate] = []
    for clause in clauses:
        planner = Planner(clause, relations)
        if not clause.maintained:
            strands += planner.firing_strands()
        elif clause.aggregates:
            aggregates.append(planner.maintained_aggregate())
            strands += planner.counting_strands(aggregates[-1].name)
        elif any(atom.name in group_of[clause.head.name] for atom in clause.atoms):
            strands += planner.recursive_strands(group_of[clause.head.name])
        else:
            strands += planner.counting_strands(clause.head.name)
    strata = [
        Stratum(tuple([n for n in group if relations[n].is_table]), tuple([a for a in aggregates if a.head in group]))
        for group in groups
    ]
    return strands, strata


def _properties(declared: Declarations) -> Properties:
    observer = Observer(declared.relations, declared.clauses)
    for kind, clause in declared.properties:
        observer.add(kind, clause)
    relations = observer.relations
    views = [each for view in observer.views for each in check(view, relations, [])]
    strands, strata = _plan([each for view in views for each in without_folds(view, relations)], relations)
    rules = tuple([each.rule for each in observer.properties])
    # Its steps all end, since no property reads another. One that was undone would hide a match.
    program = Program(dict(relations), rules, tuple(strands), tuple(strata), max_derivations=sys.maxsize)
    return Properties(tuple(observer.properties), observer.readings, program)


def _max_derivations(preprocessor: Preprocessor) -> int:
    tokens = preprocessor.macros.body("MAX_DERIVATIONS")
    if tokens is None:
        return DEFAULT_MAX_DERIVATIONS
    if len(tokens) != 1 or type(tokens[0].value) is not int or tokens[0].value < 1:
        raise RuleError(tokens[0].position if tokens else None, "MAX_DERIVATIONS must be a positive integer")
    return tokens[0].value


def compile_sources(
    sources: Sequence[str | os.PathLike[str] | Source],
    defines: Mapping[str, object],
    bundled: Sequence[Path],
    sql_tables: Collection[str] | None = None,
) -> Program:
    preprocessor = Preprocessor(defines, bundled)
    for source in sources:
        preprocessor.add(source)
    statements = parse(preprocessor.tokens)
    schema = Schema(statements, Modules(statements, preprocessor.includes))
    declared = read_declarations(statements, schema)
    lint.refuse_sql_tables(declared, sql_tables or ())

    relations, periodics = Relations(declared.relations), list[Periodic]()
    wholes = [each for clause in declared.wholes for each in check(clause, relations, periodics)]
    checked = [each for clause in wholes for each in clause.split()]
    localizer = Localizer(relations)
    for clause in (*wholes, *declared.ownerships):
        for each in without_folds(clause, relations):
            localizer.add(each)
    stratify(localizer.clauses)  # Before the annotation, so that an error names the author's own tables.
    clauses, shipments = annotate_cycles(localizer.clauses, localizer.shipments, relations)

    strands, strata = _plan(clauses, relations)
    strands += [strand for stage in declared.stages for strand in _stage_strands(stage, relations, declared.positions)]
    strands.sort(key=lambda strand: strand.rule.number)
    graph = Graph()
    for strand in strands:
        graph.chain(strand.elements)
    graph.check()

    warnings = lint.warnings(declared, checked, relations, periodics, statements, sql_tables is not None)
    changing = {strand.trigger.partition("#")[0] for strand in strands if "#" in strand.trigger}
    return Program(
        relations=dict(relations),
        rules=tuple(declared.rules),
        strands=tuple(strands),
        strata=tuple(strata),
        shipments=tuple(shipments),
        periodics=tuple(periodics),
        facts=tuple(declared.facts),
        shapes={name: each.shape for name, each in schema.tuples.items()},
        types={name: each.shape for name, each in schema.types.items()},
        watches=declared.watches,
        ready_modules=frozenset(clause.rule.module for clause in checked if clause.head.name == "sys::ready"),
        announced=frozenset(changing | {shipment.outbox for shipment in shipments}),
        max_derivations=_max_derivations(preprocessor),
        warnings=(*preprocessor.warnings(), *warnings),
        properties=_properties(declared) if declared.properties else None,
    )
