"""What this database adds to CREATE TABLE and ALTER TABLE: the placement clause, and options."""

from typing import NamedTuple, TypeAlias

from dbops.model.errors import SqlError
from dbops.model.schema import HASH, LOCAL, NEVER, RANGE, REPLICATED, Schema, Table, fold, quote
from dbops.syntax.words import Word

Options: TypeAlias = dict[str, int | str | None]

MAX_FRAGMENTS = 1024
FORMERLY = "formerly"  # It names the table that a new one is to be: a rename that keeps the spelling of the text.
_MAX_COUNT = 2**31 - 1
_ALLOWED = {
    HASH: ("replicas", "fragments", "max_nodes", "colocate"),
    RANGE: ("replicas", "max_nodes", "colocate"),
    REPLICATED: ("replicas",),
    LOCAL: (),
}
_EXPIRY = ("ttl", "ttl_column")  # For every placement, and not shared by colocated tables.
_USAGE = "a table ends with [PARTITION BY HASH|RANGE (columns) | REPLICATED | LOCAL] [WITH (name = value)]"


class Placement(NamedTuple):
    kind: str
    columns: tuple[str, ...]
    options: Options


class _Reader:
    def __init__(self, words: list[Word], usage: str) -> None:
        self.words, self._usage = words[::-1], usage

    def accept(self, key: str) -> bool:
        return bool(self.words and self.words[-1].key == key and self.words.pop())

    def expect(self, *keys: str) -> None:
        for key in keys:
            if not self.accept(key):
                raise self.error()

    def take(self) -> Word:
        if not self.words or self.words[-1].key in ("(", ")", ",", "=", ";"):
            raise self.error()
        return self.words.pop()

    def finish(self) -> None:
        if self.accept(";"):
            raise SqlError("You can only execute one statement at a time.")
        if self.words:
            raise self.error()

    def error(self) -> SqlError:
        cause = f'near "{self.words[-1].text}": syntax error' if self.words else "incomplete input"
        return SqlError(f"{cause}; {self._usage}", "OperationalError")


def cut_placement(sql: str, words: list[Word]) -> tuple[str, Placement]:
    """Split a CREATE TABLE into what SQLite can run and the rest."""
    for position, word in enumerate(words):
        is_ours = word.key in ("partition", "replicated", "local", "with") and not word.depth
        if is_ours and words[position - 1].key in (")", "strict", "rowid"):
            return sql[: words[position - 1].end], _read_placement(_Reader(words[position:], _USAGE))
    return sql[: words[-1].end], Placement(HASH, (), {})


def _read_placement(reader: _Reader) -> Placement:
    kind, columns = HASH, []
    if reader.accept("partition"):
        reader.expect("by")
        if reader.accept("range"):
            kind = RANGE
        else:
            reader.expect("hash")
        reader.expect("(")
        columns.append(reader.take().name)
        while reader.accept(","):
            columns.append(reader.take().name)
        reader.expect(")")
    elif reader.accept("replicated"):
        kind = REPLICATED
    elif reader.accept("local"):
        kind = LOCAL
    options = _read_options(reader) if reader.accept("with") else {}
    reader.finish()
    return Placement(kind, tuple(columns), options)


def read_settings(words: list[Word]) -> Options:
    """The list after ALTER TABLE ... SET."""
    reader = _Reader(words, "write ALTER TABLE name SET (replicas = 3, max_nodes = 8)")
    options = _read_options(reader)
    reader.finish()
    return options


def _read_options(reader: _Reader) -> Options:
    options: Options = {}
    reader.expect("(")
    while not options or reader.accept(","):
        name = fold(reader.take().name)
        if name not in (*_ALLOWED[HASH], *_EXPIRY, FORMERLY):
            raise SqlError(f"unknown table option {name}; the options are {', '.join(_ALLOWED[HASH] + _EXPIRY)}")
        if name in options:
            raise SqlError(f"the option {name} is given twice")
        reader.expect("=")
        options[name] = _read_value(reader, name)
    reader.expect(")")
    return options


def _read_value(reader: _Reader, name: str) -> int | str | None:
    if name in ("max_nodes", *_EXPIRY) and reader.accept("null"):
        return None
    if name in ("colocate", "ttl_column", FORMERLY):
        return reader.take().name
    text, most = reader.take().text, MAX_FRAGMENTS if name == "fragments" else _MAX_COUNT
    count = int(text) if text.isascii() and text.isdigit() and len(text) < 20 else -1
    if name == "ttl" and not 0 <= count <= most:
        raise SqlError(f"ttl must be a whole number of seconds, from 0 to {most}")
    if name != "ttl" and not 1 <= count <= most:
        raise SqlError(f"{name} must be a whole number {f'from 1 to {most}' if name == 'fragments' else 'above 0'}")
    return count


def place(schema: Schema, table: Table, placement: Placement) -> Table:
    """Give a new table its placement. `schema` does not have it yet."""
    table = table._replace(
        placement=placement.kind,
        partition=_partition(table, placement.columns),
        fragments=1 if placement.kind == REPLICATED else None,
        family=table.id,
    )
    table, options = _with_expiry(table, placement.options)
    _check_allowed(table, options)
    if "colocate" not in options:
        return _with_counts(table, options)
    other = _companion(schema, table, str(options.pop("colocate")))
    for name, value in options.items():
        if value != getattr(other, name):
            raise SqlError(f"a colocated table takes {name} from {other.name}; leave that option out")
    return table._replace(
        family=other.family, replicas=other.replicas, fragments=other.fragments, max_nodes=other.max_nodes
    )


def clause_of(schema: Schema, table: Table) -> str:
    """What would place the table as it is now, if the schema's tables were created again in order."""
    first = next(other for other in schema.published if other.family == table.family)
    options: Options = {name: getattr(table, name) for name in _ALLOWED[table.placement] if name != "colocate"}
    if first.id != table.id:
        options = {"colocate": quote(first.name)}
    options["ttl"] = table.ttl
    options["ttl_column"] = next((quote(each.name) for each in table.columns if each.id == table.ttl_column), None)
    settings = ", ".join(f"{name} = {value}" for name, value in options.items() if value is not None)
    kind = table.placement.upper()
    if table.placement in (HASH, RANGE):
        columns = ", ".join(quote(table.columns[position].name) for position in table.partition)
        kind = f"PARTITION BY {kind} ({columns})" if columns else ""
    return f"{kind} WITH ({settings})".lstrip() if settings else kind


def with_settings(schema: Schema, table: Table, options: Options) -> tuple[Table, ...]:
    """The schema's tables after ALTER TABLE ... SET. Colocated tables share fragments, so they change together."""
    for name in ("fragments", "colocate"):
        if name in options:
            raise SqlError(f"{name} can be set only when a table is created", "NotSupportedError")
    table, options = _with_expiry(table, options)
    _check_allowed(table, options)
    tables = [table if other.id == table.id else other for other in schema.tables]
    return tuple([_with_counts(other, options) if other.family == table.family else other for other in tables])


def _with_expiry(table: Table, options: Options) -> tuple[Table, Options]:
    """Also returns the options that are left."""
    given = {name: options[name] for name in _EXPIRY if name in options}
    if isinstance(wanted := given.get("ttl_column"), str):
        ids = {fold(column.name): column.id for column in table.columns}
        if fold(wanted) not in ids:
            raise SqlError(f"ttl_column names {wanted}, but table {table.name} has no such column")
        given["ttl_column"] = ids[fold(wanted)]
    is_off = set(given.values()) == {None}
    table = table._replace(**(dict.fromkeys(_EXPIRY) if is_off else given))
    if (table.ttl is None) != (table.ttl_column is None):
        raise SqlError("ttl and ttl_column need each other, as in (ttl = 86400, ttl_column = 'at')")
    return table, {name: value for name, value in options.items() if name not in given}


def _check_allowed(table: Table, options: Options) -> None:
    for name in options:
        if name not in _ALLOWED[table.placement]:
            raise SqlError(f"the option {name} does not apply to a {table.placement.upper()} table")


def _with_counts(table: Table, options: Options) -> Table:
    table = table._replace(**options)  # type: ignore[arg-type]
    if table.max_nodes is not None and table.max_nodes < table.replicas:
        raise SqlError(
            f"max_nodes = {table.max_nodes} is too few for replicas = {table.replicas}, as each copy needs a node"
        )
    return table


def _partition(table: Table, names: tuple[str, ...]) -> tuple[int, ...]:
    known = {fold(column.name): position for position, column in enumerate(table.columns)}
    positions: list[int] = []
    for name in names:
        position = known.get(fold(name))
        if position is None:
            raise SqlError(f"cannot partition by {name}: table {table.name} has no such column")
        if position in positions:
            raise SqlError(f"PARTITION BY names the column {name} twice")
        if table.key and position not in table.key:
            raise SqlError(f"cannot partition by {name}: it must be part of the primary key")
        positions.append(position)
    return tuple(positions) or table.key


def _companion(schema: Schema, table: Table, name: str) -> Table:
    other = schema.table(name)
    if other is None or other.lapses_at == NEVER:
        raise SqlError(f"cannot colocate with {name}: no such table")
    if other.placement != table.placement:
        raise SqlError(f"cannot colocate with {name}: it is a {other.placement.upper()} table")
    for each in (table, other):
        if not each.partition:
            raise SqlError(f"cannot colocate with {name}: {each.name} has no primary key and no PARTITION BY")
    if _partition_kinds(table) != _partition_kinds(other):
        raise SqlError(
            f"cannot colocate with {name}: its partition key is ({_partition_kinds(other)}), "
            f"and that of {table.name} is ({_partition_kinds(table)})"
        )
    return other


def _partition_kinds(table: Table) -> str:
    """Equal if values that SQL takes for equal have the same position."""
    columns = [table.columns[position] for position in table.partition]
    kinds = {"TEXT": "text", "BLOB": "untyped"}
    return ", ".join(
        kinds.get(column.affinity, "number") + ("" if column.collation == "BINARY" else f" COLLATE {column.collation}")
        for column in columns
    )
