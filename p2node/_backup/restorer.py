"""A restore, through ordinary connections. It checks everything first, and takes back what it made if it fails."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from dbops.cluster.installed import MAX_INSTALLED_BYTES
from dbops.model.packing import pack
from dbops.model.schema import fold, quote
from dbops.syntax.mirrors import insert_into
from elements.errors import Error
from p2node._backup import rules
from p2node._backup.contents import BackupError, Declaration
from p2node._backup.rehearsal import Load, Rehearsal, statement_of
from p2node._backup.source import Source
from p2node._client.connection import Connection
from p2node._errors import DatabaseError, OutcomeUnknown

_BATCH_ROWS, _BATCH_BYTES = 5000, 2**20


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
        self.made: list[Declaration] = []  # With any that may have been.
        self._dropped: list[Declaration] = []  # Likewise.
        self.installed = {} if choices.skips_rules else source.installed
        self._replaced: dict[str, bytes | None] = {}  # What was installed under each name that it may have changed.

    def run(self) -> None:
        try:
            with closing(self._connect(None)) as db:
                rehearsal, existing = self._check(db)
                earlier = self._check_rules()
                self._fill(db, rehearsal, existing)
                self._install(earlier)
                if not self._choices.skips_grants:
                    self._restore_access(db)
        except (Error, KeyboardInterrupt) as error:
            cause = str(error).removesuffix("; nothing changed") or "interrupted"
            raise BackupError(f"{cause}\n{self._take_back()}") from None

    # Before any change.

    def _check(self, db: Connection) -> tuple[Rehearsal, list[Declaration]]:
        rehearsal = Rehearsal(self._source)
        names = {fold(each.name) for each in rehearsal.declarations}
        listed = db.execute("SELECT type, name, tbl_name, sql FROM sqlite_master WHERE sql NOT NULL")
        existing = [Declaration(*row) for row in listed if fold(row[1]) in names]
        if existing and not self._choices.replaces:
            listing = ", ".join(map(str, existing))
            raise BackupError(f"the cluster already has {listing}; drop or rename what is in the way, or say --replace")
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
        return rehearsal, existing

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

    def _fill(self, db: Connection, rehearsal: Rehearsal, existing: Sequence[Declaration]) -> None:
        for each in existing:
            _change(db, _drop(each), each, self._dropped)
        last = [each for each in rehearsal.declarations if each.type == "view" or rehearsal.is_built_last(each)]
        for each in rehearsal.declarations:
            if each not in last:
                _change(db, statement_of(each), each, self.made)
        for load in rehearsal.loads:
            if load.node is None:
                self._load(db, load)
            else:
                with closing(self._connect(load.node)) as member:
                    self._load(member, load)
        for each in last:
            _change(db, statement_of(each), each, self.made)

    def _load(self, db: Connection, load: Load) -> None:
        name = load.table.name
        for rows in _batches(load.rows(self._source)):
            try:
                stored = db.executemany(insert_into(name, load.columns), rows).rowcount
            except DatabaseError as error:
                raise BackupError(f"cannot fill {name}: {error}") from None
            if stored != len(rows):  # An ON CONFLICT IGNORE met another client's row.
                raise BackupError(f"cannot fill {name}: something else is writing to it")
            self.counts[name] += stored
            self._progress(name, self.counts[name])

    def _install(self, earlier: Mapping[str, bytes]) -> None:
        """After the rows, since rules act on what they find."""
        for name, packed in self.installed.items():
            if earlier.get(name) != packed:
                self._note(f"installing the rules {name} on all members, as the backup does")
                self._replaced[name] = earlier.get(name)
                with closing(self._connect(None)) as db:
                    rules.install(db, name, packed)

    def _restore_access(self, db: Connection) -> None:
        """Last, so that no client sees a table half filled, and since a revocation cannot be taken back."""
        grants, revoked = self._source.access
        if revoked:
            nodes = db.execute("SELECT certificate FROM p2_nodes")
            in_use = {fold(name) for name in (self._choices.own_key, *(name for (name,) in nodes)) if name}
            if spared := [name for name in revoked if fold(name) in in_use]:
                self._note(f"not revoking {', '.join(spared)}, as the backup does: this cluster or this client uses it")
            if names := [name for name in revoked if name not in spared]:
                self._note(f"revoking the certificates named {', '.join(names)}, as the backup does")
                db.execute(f"REVOKE CERTIFICATE {', '.join(map(quote, names))}")
        made = {each.name for each in self.made}
        clients: dict[tuple[str, str], list[str]] = {}
        for name, client, privilege in grants:
            if name in made:
                clients.setdefault((name, privilege), []).append(client)
        for (name, privilege), holders in clients.items():
            db.execute(f"GRANT {privilege} ON TABLE {quote(name)} TO {', '.join(map(quote, holders))}")

    def _take_back(self) -> str:
        """Returns the state that the cluster is left in."""
        if not (self.made or self._dropped or self._replaced):
            return "nothing was changed"
        left = [each for each in self.made if each.type != "index"]  # Indexes go with their tables.
        replaced = f"--replace has dropped the earlier {', '.join(map(str, self._dropped))}; " if self._dropped else ""
        self._note("the restore has failed; dropping what it made")
        try:
            with closing(self._connect(None)) as db:
                for name, packed in reversed(list(self._replaced.items())):
                    rules.install(db, name, packed)
                    del self._replaced[name]
                while left:
                    db.execute(_drop(left[-1]))
                    left.pop()
        except Error:
            if names := [*map(str, left), *(f"rules {name}" for name in self._replaced)]:
                state = f"these are left, and may be incomplete: {', '.join(names)}"
                return f"{replaced}{state}; repeat the restore with --replace"
        return f"{replaced}all that the restore made was dropped again, so it can be repeated"


def _drop(declaration: Declaration) -> str:
    return f"DROP {declaration.type.upper()} IF EXISTS {quote(declaration.name)}"


def _change(db: Connection, sql: str, declaration: Declaration, done: list[Declaration]) -> None:
    done.append(declaration)
    try:
        db.execute(sql)
    except DatabaseError as error:
        if not isinstance(error, OutcomeUnknown):  # A table of that name is then someone else's.
            done.pop()
        raise BackupError(f"cannot {sql.split()[0].lower()} {declaration}: {error}") from None


def _batches(rows: Iterable[Sequence[Any]]) -> Iterator[list[Sequence[Any]]]:
    batch: list[Sequence[Any]] = []
    size_bytes = 0
    for row in rows:
        row_bytes = len(pack(row))
        if batch and (len(batch) == _BATCH_ROWS or size_bytes + row_bytes > _BATCH_BYTES):
            yield batch
            batch, size_bytes = [], 0
        batch.append(row)
        size_bytes += row_bytes
    if batch:
        yield batch
