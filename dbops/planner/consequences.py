"""All that a write can lead to, through triggers and foreign keys, and the triggers by which it asks for rows.

SQLite itself runs it all, in a scratch database that holds only some rows. So each trigger there first calls
`_p2_has(gate, values...)`, which says whether the rows of that gate's probes are present, and notes them if not. The
user's triggers gain that call in their WHEN. Triggers of our own make it for keys, unique values, parents and children.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from dbops.model.schema import Index, Schema, Table, fold, quote
from dbops.planner import probes
from dbops.planner.analysis import Analyst, Statement
from dbops.planner.probes import Probe, Prober
from dbops.syntax import rowids
from dbops.syntax.foreign_keys import ForeignKey, KeyId, keys_from, keys_to, parents_of
from dbops.syntax.statement import parse
from dbops.syntax.trigger_rowids import with_other_hashes, with_row_hashes
from dbops.syntax.triggers import Outline, Trigger, Words, outline, read_trigger, text_of, without_raise

HAS = "_p2_has"

_ROWID = frozenset(["rowid", "_rowid_", "oid"])
_COMPARISONS = frozenset(["=", "==", "!=", "<>", "<", "<=", ">", ">=", "is", "in", "between", "case"])
_PASSIVE = "NO ACTION", "RESTRICT"


class Change(NamedTuple):
    name: str  # Of a table or a view, folded.
    kind: str  # INSERT, UPDATE or DELETE
    assigned: frozenset[str] = frozenset()
    replaces: bool = False  # By the conflict clause of a statement, which passes on to those of its triggers.
    is_replacement: bool = False  # A DELETE that a conflict makes.


class Policy(NamedTuple):
    """What decides the consequences, apart from the schema."""

    enforces_keys: bool
    owed: frozenset[KeyId] = frozenset()  # The keys with violations that the transaction has yet to mend.
    drops_target: bool = False  # The write is DROP TABLE's own DELETE.
    skips_failures: bool = False  # A set of parameters that fails does nothing, and the others go on.


def may_have_consequences(schema: Schema, table: Table) -> bool:
    return bool(table.triggers or keys_from(schema, table) or keys_to(schema, table))


class Consequences:
    def __init__(self, schema: Schema, first: Iterable[Change], policy: Policy) -> None:
        self.schema, self.policy = schema, policy
        self.changes: dict[Change, None] = {}
        self.fired: dict[str, str] = {}  # By the text of each trigger, the name of its table or view.
        self.as_child: dict[tuple[int, int], ForeignKey] = {}  # The keys for which it must look at parents.
        self.as_parent: dict[tuple[int, int], ForeignKey] = {}
        self.exist = False
        todo = list(first)
        while todo:
            if (change := todo.pop()) not in self.changes:
                self.changes[change] = None
                todo += self._following(change)

    @property
    def written(self) -> list[Table]:
        return [table for table in map(self.schema.table, dict.fromkeys(each.name for each in self.changes)) if table]

    def of(self, table: Table, kind: str) -> list[Change]:
        return [each for each in self.changes if each[:2] == (fold(table.name), kind)]

    def updates(self, table: Table, places: Collection[int]) -> bool:
        return any(_touches(table, change, places) for change in self.of(table, "UPDATE"))

    def _following(self, change: Change) -> Iterator[Change]:
        table = self.schema.table(change.name)
        subject = table or self.schema.view(change.name)
        for _, sql in subject.triggers if subject else ():
            trigger = read_trigger(sql)
            if trigger.event == change.kind and (not trigger.columns or trigger.columns & change.assigned):
                self.fired[sql], self.exist = change.name, True
                for each in map(outline, trigger.statements):
                    if each.target:
                        yield from _changes(each.target, each.kind, each.assigned, change.replaces or each.replaces)
        if table is None:
            return
        if change.kind != "DELETE" and (change.replaces or parse(table.sql).has("conflict replace")):
            yield Change(change.name, "DELETE", replaces=True, is_replacement=True)
        if self.policy.enforces_keys:
            yield from self._actions(table, change)

    def _actions(self, table: Table, change: Change) -> Iterator[Change]:
        for key in keys_from(self.schema, table):
            # SQLite checks a table's key to itself whenever an UPDATE touches any key at all.
            if key.is_to_itself or _touches(table, change, key.places):
                self.as_child[table.id, key.declared.number] = key
            if _touches(table, change, key.places):
                self.exist |= change.kind != "DELETE" or key.id in self.policy.owed or not key.parent_places
        for key in keys_to(self.schema, table):
            if change.kind == "INSERT" and key.id not in self.policy.owed:
                continue
            if not _touches(table, change, key.parent_places or _named_in_parent(key)):
                continue
            self.as_parent[key.child.id, key.declared.number], self.exist = key, True
            action = key.declared.on_delete if change.kind == "DELETE" else key.declared.on_update
            if change.kind != "INSERT" and action not in _PASSIVE and key.parent_places:
                is_delete = (change.kind, action) == ("DELETE", "CASCADE")
                assigned = frozenset([] if is_delete else map(fold, key.declared.columns))
                yield Change(fold(key.child.name), "DELETE" if is_delete else "UPDATE", assigned)


def changes_of(statement: Statement) -> Iterator[Change]:
    assert statement.target
    return _changes(
        statement.target.name, statement.kind, statement.assigned, statement.parsed.on_conflict == "replace"
    )


def _changes(name: str, kind: str, assigned: frozenset[str], replaces: bool) -> Iterator[Change]:
    yield Change(fold(name), kind, assigned if kind == "UPDATE" else frozenset(), replaces)
    if assigned and kind == "INSERT":
        yield Change(fold(name), "UPDATE", assigned, replaces)


def _touches(table: Table, change: Change, places: Collection[int]) -> bool:
    if change.kind != "UPDATE":
        return True
    if table.has_integer_key and table.key[0] in places and change.assigned & _ROWID:
        return True
    return any(table.columns[at].generated or fold(table.columns[at].name) in change.assigned for at in places)


def _named_in_parent(key: ForeignKey) -> Sequence[int]:
    assert key.parent
    names = set(map(fold, key.declared.parent_columns))
    return (
        [at for at, column in enumerate(key.parent.columns) if fold(column.name) in names] if names else key.parent.key
    )


class Gates:
    """The triggers for a scratch database, and the probes that they ask by."""

    def __init__(
        self, consequences: Consequences, analyst: Analyst, sql: str = "", *, looks_for_rivals: bool = True
    ) -> None:
        """`sql` is the write, if there is only one. A rival is a row that holds a key or unique value that it wants."""
        self._sql, self._looks_for_rivals = sql, looks_for_rivals
        self._consequences, self._prober = consequences, Prober(analyst, consequences.schema)
        self.probes: list[Sequence[Probe]] = []  # By the number of the gate.
        schema = consequences.schema
        subjects = [schema.table(name) or schema.view(name) for name in dict.fromkeys(consequences.fired.values())]
        self.triggers = [
            with_other_hashes(self._gated(read_trigger(with_row_hashes(sql, subject)), subject.name), subject, schema)
            for subject in filter(None, subjects)
            for _, sql in subject.triggers
            if sql in consequences.fired
        ]
        for table in consequences.written:  # SQLite fires the newest first, so no RAISE(IGNORE) can hide a row.
            self.triggers += self._watching(table)

    @property
    def mentions(self) -> set[str]:
        return self._prober.mentions

    def before(self, statement: Statement) -> list[Probe]:
        """For what the statement itself reads. They take its parameters."""
        if self._consequences.policy.drops_target:  # It fires no trigger on its own table, not even a gate.
            assert statement.target
            schema, table = self._consequences.schema, statement.target
            linked = [table, *parents_of(schema, table), *(key.child for key in keys_to(schema, table))]
            return [probes.whole_table(each) for each in linked]
        if statement.kind == "INSERT" and not {"select", "in"} & statement.mentions.keys():
            return []
        places = statement.parameters.places
        words = [
            word._replace(text=f"?{places[word.start][1]}") if word.kind == "parameter" else word
            for word in statement.parsed.words
        ]
        return self._prober.of_statement(outline(words), {})

    def _call(self, found: Sequence[Probe], arguments: Sequence[str]) -> str:
        self.probes.append(found)
        used = {number for probe in found for number in probe.numbers}
        given = [text if number in used else "NULL" for number, text in enumerate(arguments[: max(used, default=0)], 1)]
        return f"{HAS}({', '.join([str(len(self.probes) - 1), *given])})"

    def _gated(self, trigger: Trigger, name: str) -> str:
        """A trigger that lacks rows does not run at all, so that it cannot fail and hide what later rows need."""
        numbers: dict[str, int] = {}

        def needs(words: Words, is_condition: bool = False) -> list[Probe]:
            words, operands = self._prober.operands_in(without_raise(words), name, numbers)
            statement = Outline("SELECT", query=f"SELECT {text_of(words)}") if is_condition else outline(words)
            return self._prober.of_statement(statement, operands)

        before = needs(trigger.condition, is_condition=True) if trigger.condition else []
        inside = [probe for words in trigger.statements for probe in needs(words)]
        tests = [f"WHEN NOT {self._call(before, list(numbers))} THEN 0"] if before else []
        tests += [f"WHEN {text_of(trigger.condition) or 1} THEN {self._call(inside, list(numbers)) if inside else 1}"]
        return f"{trigger.head} WHEN CASE {' '.join(tests)} END {trigger.body}"

    def _watching(self, table: Table) -> Iterator[str]:
        consequences = self._consequences
        deletes = consequences.of(table, "DELETE")
        rivals = [(table.key, probes.equal_to(table, table.key))] if table.key else []
        rivals += [
            (tuple(table.places(each)), probes.holder_of(table, each))
            for each in table.lookups
            if each.is_unique and not each.is_opaque
        ]
        parents = [
            (key.places, replace(probes.equal_to(key.parent, key.parent_places), is_shared=True))
            for key in consequences.as_child.values()
            if key.child is table and key.parent and key.parent_places
        ]
        keys = [key for key in consequences.as_parent.values() if key.parent is table and key.parent_places]
        children = [(key.parent_places, _children(key)) for key in keys]
        owed = [each for key, each in zip(keys, children, strict=True) if key.id in consequences.policy.owed]
        assigned = {name for each in consequences.of(table, "UPDATE") for name in each.assigned}
        texts = [self._sql, *consequences.fired]
        sets_hidden_keys = any(rowids.sets_hidden_keys(sql, table, assigned) for sql in texts)
        opaque = [probes.whole_table(table)] * (sets_hidden_keys or any(index.is_opaque for index in table.lookups))
        replaces = any(each.is_replacement for each in deletes)
        if opaque and replaces:
            opaque += [probes.whole_table(probe.table) for _, probe in parents + children]
        always = [f"SELECT {self._call(opaque, [])}"] if opaque else []
        # A REPLACE fires no trigger, so the rows that it is about to remove are looked up.
        replaced = [
            self._ask(table, each, quote(table.name), _clashes(table, *rival))
            for rival in rivals * replaces
            for each in parents + children
        ]

        rivals *= self._looks_for_rivals
        bodies: dict[str, list[str]] = {}
        if consequences.of(table, "INSERT"):
            bodies["AFTER INSERT"] = [self._ask(table, each, "new") for each in rivals + parents + owed]
            if len(rivals) > 1 or replaced or always:  # Which conflict comes first may depend on rows that are lacking.
                bodies["BEFORE INSERT"] = always + replaced + [self._ask_before(table, each) for each in rivals]
        if consequences.of(table, "UPDATE"):
            moved = [each for each in rivals + children if consequences.updates(table, each[0])]
            asks = [self._ask(table, each, "new", _differs(table, each[0])) for each in moved]
            asks += [self._ask(table, each, "old", _differs(table, each[0])) for each in moved if each in children]
            asks += [
                self._ask(table, each, row) for each in parents * self._checks_updates(table) for row in ("old", "new")
            ]
            bodies["BEFORE UPDATE"], bodies["AFTER UPDATE"] = always + replaced + asks, asks
        if deletes:
            bodies["BEFORE DELETE"] = [self._ask(table, each, "old") for each in parents + children]
        for event, body in bodies.items():
            if body:
                name = quote(f"_p2_{table.id} {event}")
                yield f"CREATE TRIGGER {name} {event} ON {quote(table.name)} BEGIN {'; '.join(body)}; END"

    def _checks_updates(self, table: Table) -> bool:
        consequences = self._consequences
        own = [key.places for key in keys_from(consequences.schema, table)]
        others = [key.parent_places for key in keys_to(consequences.schema, table)]
        return any(consequences.updates(table, places) for places in own + others)

    def _ask(self, table: Table, need: tuple[Sequence[int], Probe], row: str, condition: str = "1") -> str:
        places, probe = need
        values = [f"{row}.{quote(table.columns[at].name)}" for at in places]
        source = "" if row in ("old", "new") else f" FROM {row}"
        is_computed = probe.index and probe.index.name
        tests = " AND ".join([condition, *(f"{value} NOT NULL" for value in values if not is_computed)])
        return f"SELECT {self._call([probe], values)}{source} WHERE {tests}"

    def _ask_before(self, table: Table, need: tuple[Sequence[int], Probe]) -> str:
        is_rowid = table.has_integer_key and need[0] == table.key  # One that is yet to be generated reads as -1.
        return self._ask(
            table, need, "new", f"new.{quote(table.columns[table.key[0]].name)} != -1" if is_rowid else "1"
        )


def _children(key: ForeignKey) -> Probe:
    assert key.parent
    probe = probes.equal_to(key.child, key.places, [probes.operand_of(key.parent, at) for at in key.parent_places])
    return replace(probe, is_shared=key.declared.on_delete in _PASSIVE and key.declared.on_update in _PASSIVE)


def _differs(table: Table, places: Sequence[int]) -> str:
    names = [quote(table.columns[at].name) for at in places]
    return f"({' OR '.join(f'new.{name} IS NOT old.{name} COLLATE BINARY' for name in names)})"


def _clashes(table: Table, places: Sequence[int], probe: Probe) -> str:
    if probe.index and probe.index.name:
        return _may_clash(table, probe.index)
    collations = probe.index.collations if probe.index else [table.columns[at].collation for at in places]
    names = [quote(table.columns[at].name) for at in places]
    return " AND ".join(f"{name} = new.{name} COLLATE {each}" for name, each in zip(names, collations, strict=True))


def _may_clash(table: Table, index: Index) -> str:
    """It leaves out a term that may fail on the new row, or differ there because that row has no affinities."""
    tests = [f"({table.condition(index) or 1})"]
    for term, collation in zip(index.terms, index.collations, strict=True):
        if len(term) == 1 or not (index.condition or _COMPARISONS & {fold(str(piece)) for piece in term}):
            tests.append(f"({table.spelt(term)}) = ({table.spelt(term, 'new.')}) COLLATE {collation}")
    return " AND ".join(tests)
