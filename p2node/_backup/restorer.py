"""A restore, through ordinary connections. It checks everything first, and then makes one transaction."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing, suppress
from typing import NamedTuple

from dbops.cluster.installed import MAX_INSTALLED_BYTES
from dbops.model.schema import fold, quote
from dbops.syntax.statement import parse
from elements.errors import Error
from p2node._backup import rules
from p2node._backup.contents import DECLARED, HEADER_PRAGMAS, BackupError, Declaration
from p2node._backup.rehearsal import Load, Rehearsal, statement_of
from p2node._backup.source import Source
from p2node._backup.writer import strict_insert
from p2node._client.connection import Connection
from p2node._client.parameters import PackedSets
from p2node._errors import Conflict, DatabaseError, OutcomeUnknown

_TRIES = 3
_STAGED = " (being restored)"


class Choices(NamedTuple):
    replaces: bool = False
    skips_unsupported: bool = False
    moves: Mapping[str, str] = {}  # Where a node's LOCAL rows go instead.
    skipped_nodes: Collection[str] = ()
    skips_grants: bool = False
    own_key: str | None = None  # The name on this client's certificate.
    skips_rules: bool = False


class Restorer:
    def __init__(
        self,
        source: Source,
        connect: Callable[[str | None], Connection],
        choices: Choices,
        note: Callable[[str], None],
        progress: Callable[[str, int], None],
    ) -> None:
        """`connect` gives an autocommit connection to a member, or for None to the node that the user named."""
        self._source, self._connect, self._choices = source, connect, choices
        self._note, self._progress = note, progress
        self.counts: Counter[str] = Counter()
        self.made: list[Declaration] = []
        self.installed = {} if choices.skips_rules else source.installed
        self._staged: list[str] = []  # The tables that it may have made outside its transaction.
        self._state = "nothing was changed"

    def run(self) -> None:
        try:
            with closing(self._connect(None)) as db:
                rehearsal = self._check(db)
                earlier = self._check_rules()
                db.execute("PRAGMA foreign_keys = OFF")  # Orphans are kept, and tables come in any order.
                self._stage(db, rehearsal)
                self._commit(db, rehearsal)
                self._install(earlier)
        except (Error, KeyboardInterrupt) as error:
            cause = str(error).removesuffix("; nothing changed") or "interrupted"
            raise BackupError(f"{cause}\n{self._state}{self._unstage()}") from None

    # Before any change.

    def _in_the_way(self, db: Connection, rehearsal: Rehearsal) -> list[Declaration]:
        names = {(each.type == "trigger", fold(each.name)) for each in rehearsal.declarations}
        existing = [Declaration(*row) for row in db.execute(DECLARED) if (row[0] == "trigger", fold(row[1])) in names]
        if existing and not self._choices.replaces:
            listing = ", ".join(map(str, existing))
            raise BackupError(f"the cluster already has {listing}; drop or rename what is in the way, or say --replace")
        return existing

    def _check(self, db: Connection) -> Rehearsal:
        rehearsal = Rehearsal(self._source)
        self._in_the_way(db, rehearsal)
        rehearsal.try_rows(self._homes(db, rehearsal.origins()), self._progress)
        if rehearsal.obstacles and not self._choices.skips_unsupported:
            listing = "".join(f"\n  {obstacle}" for obstacle in rehearsal.obstacles)
            raise BackupError(f"these cannot be imported:{listing}\nsay --skip-unsupported to import the rest")
        for text in (
            *(f"in this backup, {gap}" for gap in self._source.gaps),
            *(f"leaving out {obstacle}" for obstacle in rehearsal.obstacles),
            *rehearsal.notes,
        ):
            self._note(text)
        return rehearsal

    def _check_rules(self) -> dict[str, bytes]:
        """Returns those that the cluster has."""
        if not self.installed:
            return {}
        with closing(self._connect(None)) as db:
            earlier = rules.installed_on(db)
        clashing = [name for name, packed in self.installed.items() if earlier.get(name, packed) != packed]
        if clashing and not self._choices.replaces:
            raise BackupError(
                f"the cluster has other rules installed as {', '.join(clashing)}; say --replace or --skip-rules"
            )
        if sum(map(len, (earlier | self.installed).values())) > MAX_INSTALLED_BYTES:
            raise BackupError(
                f"the installed rules would be over the limit of {MAX_INSTALLED_BYTES >> 20} MiB; "
                "uninstall some, or say --skip-rules"
            )
        return earlier

    def _homes(self, db: Connection, origins: Mapping[str, Sequence[str]]) -> dict[str, str]:
        """Only members are ever dialled, whatever addresses the file names."""
        moves, skipped = self._choices.moves, self._choices.skipped_nodes
        if unknown := [node for node in (*moves, *skipped) if node not in origins]:
            raise BackupError(f"the file has no LOCAL rows of {', '.join(unknown)}")
        homes = {node: moves.get(node, node) for node in origins if node not in skipped}
        live = [node for (node,) in db.execute("SELECT address FROM p2_nodes WHERE state = 'live'")] if homes else []
        if lost := [node for node, home in homes.items() if home not in live]:
            listing = "".join(f"\n  {homes[node]}, for rows of {', '.join(origins[node])}" for node in lost)
            raise BackupError(
                f"LOCAL rows belong on nodes that are not live members:{listing}\n"
                f"start those, or for each say --move-node OLD=NEW or --skip-node OLD; live are {', '.join(live)}"
            )
        for node in skipped:
            self._note(f"leaving out the rows of {', '.join(origins[node])} that were on {node}")
        return homes

    # Changing the cluster.

    def _stage(self, db: Connection, rehearsal: Rehearsal) -> None:
        """No transaction can write other nodes' LOCAL rows. So those tables are filled first, under another name."""
        remote = {load.table.name for load in rehearsal.loads if load.node not in (None, db.node)}
        for each in [each for each in rehearsal.declarations if each.type == "table" and each.name in remote]:
            self._staged.append(each.name)
            db.execute(f"DROP TABLE IF EXISTS {quote(each.name + _STAGED)}")
            _change(db, rehearsal.renamed(each, each.name + _STAGED), each)
            for load in [load for load in rehearsal.loads if load.table.name == each.name]:
                with closing(self._connect(load.node)) as member:
                    member.execute("PRAGMA foreign_keys = OFF")
                    self._load(member, load, each.name + _STAGED)

    def _unstage(self) -> str:
        """Returns what is left."""
        with suppress(Error):
            while self._staged:
                with closing(self._connect(None)) as db:
                    db.execute(f"DROP TABLE IF EXISTS {quote(self._staged[-1] + _STAGED)}")
                self._staged.pop()
        return "".join(f"; drop the table {quote(name + _STAGED)}, or repeat the restore" for name in self._staged)

    def _commit(self, db: Connection, rehearsal: Rehearsal) -> None:
        # Other nodes' rows cannot be locked for a check either.
        online = [each for each in rehearsal.declarations if each.table in self._staged and each.is_unique_index]
        for left in reversed(range(_TRIES)):
            try:
                db.execute("BEGIN")
                self._fill(db, rehearsal, [each for each in rehearsal.declarations if each not in online])
                self._state = "the cluster has either its old tables or all the new ones; repeat it with --replace"
                db.execute("COMMIT")
                break
            except DatabaseError as error:
                if not isinstance(error, OutcomeUnknown):
                    self._state = "nothing was changed"
                if not (left and isinstance(error, Conflict)):
                    raise
                self._note("the schema or a leader has changed meanwhile; starting again")
        self._state = "the rows are restored, but not all indexes and rules; repeat the restore with --replace"
        self.made, self._staged = rehearsal.declarations, []
        for each in online:
            _change(db, statement_of(each), each)

    def _fill(self, db: Connection, rehearsal: Rehearsal, declarations: Sequence[Declaration]) -> None:
        """Triggers come after the rows, so none fires."""
        for each in self._in_the_way(db, rehearsal):
            _change(db, f"DROP {each.type.upper()} IF EXISTS {quote(each.name)}", each)
        for each in declarations:
            if each.type == "table" and each.name in self._staged:
                clause = f"WITH (formerly = {quote(each.name + _STAGED)})"
                _change(db, statement_of(each._replace(clause=clause)), each)
            elif not rehearsal.is_made_last(each):
                _change(db, statement_of(each), each)
        for load in rehearsal.loads:
            if load.table.name not in self._staged:
                self.counts[load.table.name] = 0
                self._load(db, load, load.table.name)
        for each in filter(rehearsal.is_made_last, declarations):
            _change(db, statement_of(each), each)
        self._restore_header(db, rehearsal)
        if not self._choices.skips_grants:
            self._restore_access(db, {each.name for each in declarations if each.type in ("table", "view")})

    def _load(self, db: Connection, load: Load, into: str) -> None:
        name = load.table.name
        for batch in load.batches(self._source):
            try:
                db.executemany(strict_insert(into, load.columns), PackedSets(batch.packed))
            except DatabaseError as error:
                raise type(error)(f"cannot fill {name}: {error}") from None
            self.counts[name] += len(batch.rows)
            self._progress(name, self.counts[name])

    def _restore_header(self, db: Connection, rehearsal: Rehearsal) -> None:
        """A number that the file lacks stays as it is in the cluster, which may have other tables."""
        header = self._source.header
        for pragma in HEADER_PRAGMAS:
            if number := getattr(header, pragma):
                db.execute(f"PRAGMA {pragma} = {number:d}")
        for name, last in header.sequences.items():
            if (table := rehearsal.schema.table(name)) and parse(table.sql).has("autoincrement"):
                db.execute("DELETE FROM sqlite_sequence WHERE name = ?", (table.name,))
                db.execute("INSERT INTO sqlite_sequence VALUES (?, ?)", (table.name, last))

    def _install(self, earlier: Mapping[str, bytes]) -> None:
        """After the rows, since rules act on what they find."""
        for name, packed in self.installed.items():
            if earlier.get(name) != packed:
                self._note(f"installing the rules {name} on all members, as the backup does")
                with closing(self._connect(None)) as db:
                    rules.install(db, name, packed)

    def _restore_access(self, db: Connection, made: Collection[str]) -> None:
        grants, revoked = self._source.access
        if revoked:
            nodes = db.execute("SELECT certificate FROM p2_nodes")
            in_use = {fold(name) for name in (self._choices.own_key, *(name for (name,) in nodes)) if name}
            if spared := [name for name in revoked if fold(name) in in_use]:
                self._note(f"not revoking {', '.join(spared)}, as the backup does: this cluster or this client uses it")
            if names := [name for name in revoked if name not in spared]:
                self._note(f"revoking the certificates named {', '.join(names)}, as the backup does")
                db.execute(f"REVOKE CERTIFICATE {', '.join(map(quote, names))}")
        clients: dict[tuple[str, str], list[str]] = {}
        for name, client, privilege in grants:
            if name in made:
                clients.setdefault((name, privilege), []).append(client)
        for (name, privilege), holders in clients.items():
            db.execute(f"GRANT {privilege} ON TABLE {quote(name)} TO {', '.join(map(quote, holders))}")


def _change(db: Connection, sql: str, declaration: Declaration) -> None:
    try:
        db.execute(sql)
    except DatabaseError as error:
        raise type(error)(f"cannot {sql.split()[0].lower()} {declaration}: {error}") from None
