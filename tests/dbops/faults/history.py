"""Checks that the clients' history is strictly serializable, and that indexes agree with their tables.

Each list shows the order of its writes, so every dependency between two transactions can be read off the results. The
history is strictly serializable if those dependencies and the order in real time form no cycle.

The cells add further dependencies (cells.py).
"""

from collections import Counter

import networkx

import p2node
from tests.dbops.faults.cells import LAST, Cells
from tests.dbops.faults.clients import FIRST, INDEXES, KEYS, NAMES, SHADES, UNDONE, UNIQUE
from tests.dbops.faults.invariants import Violation, require
from tests.dbops.faults.transactions import Transaction, Undone

FAULTS = (p2node.Conflict, p2node.Unavailable, p2node.OutcomeUnknown)
_DROPPED = "was dropped before it was complete"  # An index, by another client.


def needs_a_fault(operation):
    """Whether it ended as it should not in a healthy cluster."""
    error = operation.pending.error
    if isinstance(error, p2node.IntegrityError):
        return not any(step.may_collide for step in operation.steps)
    if isinstance(error, p2node.Conflict):
        return not isinstance(operation.pending, Transaction)
    return error is not None and not isinstance(error, Undone) and _DROPPED not in str(error)


def check_history(operations, db):
    lists = {k: tags.split() for k, tags in db.execute("SELECT k, tags FROM list").fetchall()}
    require(len(lists) == KEYS, "a transaction takes effect once and whole, or not at all", f"a rebuild left {lists}")
    tables = {name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()}
    made = sorted(name for each in operations for step in each.steps for name in step.creates if name in tables)
    marks = {k for table in ["mark", *made] for (k,) in db.execute(f"SELECT k FROM {table}").fetchall()} | tables
    counts = Counter(tag for tags in lists.values() for tag in tags)
    require(UNDONE not in {*counts, *tables}, "what was rolled back to a savepoint leaves nothing", lists)
    orphans = db.execute("SELECT * FROM pet WHERE owner NOT IN (SELECT k FROM owner)").fetchall()
    require(not orphans, "every child has its parent", orphans)
    graph, cells = networkx.DiGraph(), Cells(db.execute("SELECT k, tag FROM cell").fetchall())
    for tags in lists.values():
        networkx.add_path(graph, tags, why="write-write")
    for operation in operations:
        tag, _, steps, pending = operation
        require(pending.done, "every operation ends", tag)
        is_explained = isinstance(pending.error, FAULTS) or not needs_a_fault(operation)
        require(is_explained, "only faults cause errors", (tag, steps, pending.error))
        effects = counts[tag] + sum(len(marks.intersection(step.inserts + step.creates)) for step in steps)
        all_effects = sum(len(step.appends_to + step.inserts + step.creates) for step in steps)
        unknown = isinstance(pending.error, p2node.OutcomeUnknown)
        allowed = {all_effects} if pending.error is None else {0, all_effects} if unknown else {0}
        evidence = f"{tag} ended in {pending.error!r}, and has {effects} of {all_effects} effects"
        require(effects in allowed, "a transaction takes effect once and whole, or not at all", evidence)
        if pending.error is None or (effects and isinstance(pending, Transaction)):
            _add_reads(graph, operation, lists)
            cells.add_gets(operation)
        if pending.error is None or effects or (unknown and not all_effects):
            cells.add_puts(operation, is_sure=pending.error is None or bool(effects))
    _add_real_time(graph, operations)
    cells.add_reads(graph)
    while networkx.is_directed_acyclic_graph(graph):
        if not cells.add_inferred(graph):
            return
    cycle = [(*edge, graph.edges[edge]["why"]) for edge in networkx.find_cycle(graph)]
    raise Violation("dependencies and real time form no cycle", cycle)


def _add_reads(graph, operation, lists):
    tag, appended, known, by_shade = operation.tag, set(), {}, []
    for step, rows in operation.results:
        if step.gets is not None:
            continue
        appended.update(step.appends_to)
        pairs = [pair for row in rows for pair in zip(row[::2], row[1::2], strict=True)]
        keys = sorted(k for k, _ in pairs)
        require(step.shows is None or keys == sorted(step.shows), "a result has each row once", (tag, keys, step.sql))
        if step.shows is None:
            by_shade.append((step, keys, set(appended)))
        for k, text in pairs:
            seen = text.split()
            require(seen == lists[k][: len(seen)], "what was read is never lost", f"{tag} saw list {k} as {seen}")
            require((tag in seen) == (k in appended), "a transaction sees its own writes", f"{tag}, list {k}")
            known[k] = len(seen) - (k in appended)
            graph.add_edges_from(((each, tag) for each in seen[-1:] if each != tag), why="write-read")
            graph.add_edges_from(((tag, each) for each in lists[k][len(seen) :][:1] if each != tag), why="read-write")
    # Phantoms: a list that it saw in any step must be in just those results whose shade it had.
    for step, keys, appended in by_shade:
        expected = [k for k in range(KEYS) if k in known and (known[k] + (k in appended)) % SHADES == step.shade]
        require(keys == expected, "there are no phantoms", f"{tag} got {keys}, not {expected}, from {step.sql}")


def _add_real_time(graph, operations):
    """A chain of instants, so that the number of edges grows with the history and not with its square."""
    instants = [(each.pending.started, 0, each.tag) for each in operations]
    instants += [(each.pending.finished, 1, each.tag) for each in operations if each.pending.error is None]
    networkx.add_path(graph, [FIRST, *sorted(instants), LAST], why="real time")
    graph.add_edges_from(((each[2], each) if each[1] else (each, each[2]) for each in instants), why="real time")


def check_indexes(db):
    """A plus sign keeps a query from the index. Shades and names that no row has now are looked up too."""
    for (index,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'index' AND sql NOT NULL").fetchall():
        table, column = INDEXES[index]
        rows = db.execute(f"SELECT +{column}, * FROM {table} ORDER BY k").fetchall()
        for value in {"list": range(SHADES), "badge": range(NAMES)}.get(table) or sorted({row[0] for row in rows}):
            looked_up = db.execute(f"SELECT * FROM {table} WHERE {column} = ? ORDER BY k", (value,)).fetchall()
            scanned = [row[1:] for row in rows if row[0] == value]
            require(looked_up == scanned, "an index agrees with its table", (index, value))
            require(index != UNIQUE or len(scanned) <= 1, "a unique index has no value twice", (index, value))
