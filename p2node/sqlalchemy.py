"""The SQLAlchemy dialect for `p2node://HOST:PORT`: SQLAlchemy's own for SQLite, over a p2node connection."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from sqlalchemy import URL, Pool, QueuePool, exc
from sqlalchemy.dialects.sqlite.pysqlite import SQLiteDialect_pysqlite
from sqlalchemy.schema import CreateTable, DropTable

import p2node
from dbops.syntax.statement import parse
from p2node._addresses import DEFAULT_PORT, join_address
from p2node._client.options import CHOICES
from p2node._errors import Closed
from p2node._rebuilds import grants_for_copy, placement_for_copy

# SQLite ignores or refuses some of these inside a transaction, so they do not open one.
_OUTSIDE_TRANSACTIONS = "PRAGMA", "VACUUM", "BEGIN"
_ALEMBICS_COPY = "_alembic_tmp_"
_ALEMBICS_LONGEST_NAME = 50
_ARGUMENTS = "node", "tls", "timeout", *CHOICES


class Dialect(SQLiteDialect_pysqlite):
    """Its `name` stays "sqlite", by which Alembic, `with_variant` and `sqlite_where` choose their SQL."""

    driver = "p2node"
    supports_statement_cache = True

    @classmethod
    def import_dbapi(cls) -> Any:
        return p2node

    @classmethod
    def get_pool_class(cls, url: URL) -> type[Pool]:
        return QueuePool

    def create_connect_args(self, url: URL) -> tuple[list[Any], dict[str, Any]]:
        if url.username or url.password or url.database or (url.port and not url.host):
            raise exc.ArgumentError(
                "a p2node URL is p2node://HOST:PORT, with no user, password or database: "
                "a cluster is one database, and ?tls=FOLDER gives the client's key"
            )
        query = dict(url.normalized_query)
        addresses = [join_address(url.host, url.port or DEFAULT_PORT)] if url.host else []
        addresses += [address for value in query.pop("node", ()) for address in value.split(",")]
        arguments: dict[str, Any] = {}
        for name, values in query.items():
            if name not in _ARGUMENTS:
                raise exc.ArgumentError(f"a p2node URL has no argument {name!r}; it takes {', '.join(_ARGUMENTS)}")
            try:
                (value,) = values
                arguments[name] = float(value) if name == "timeout" else value
            except ValueError:
                wanted = "one number of seconds" if name == "timeout" else "given once"
                raise exc.ArgumentError(f"{name} in a p2node URL must be {wanted}") from None
        return [addresses or None], arguments

    def on_connect(self) -> Any:
        """The nodes have `regexp` and `floor`, which the parent would add."""

    def is_disconnect(self, e: Exception, connection: Any, cursor: Any) -> bool:
        if isinstance(e, Closed):
            return connection is None or connection._is_closed
        return isinstance(e, p2node.OperationalError) and connection is not None and bool(connection._session.failure)

    def do_execute(self, cursor: Any, statement: str, parameters: Any, context: Any = None) -> None:
        _begin(cursor.connection, statement)
        placement, grants = _kept(cursor.connection, context)
        with _sparing_children(cursor.connection, context):
            cursor.execute(statement + placement, parameters)
        for grant in grants:
            cursor.execute(grant)

    def do_execute_no_params(self, cursor: Any, statement: str, context: Any = None) -> None:
        self.do_execute(cursor, statement, (), context)

    def do_executemany(self, cursor: Any, statement: str, parameters: Any, context: Any = None) -> None:
        _begin(cursor.connection, statement)
        cursor.executemany(statement, parameters)

    def do_commit(self, dbapi_connection: Any) -> None:
        """SQLAlchemy takes a failed commit for the end, but one that a deferred key refuses stays open."""
        try:
            dbapi_connection.commit()
        except p2node.IntegrityError:
            with suppress(p2node.OperationalError):
                dbapi_connection.rollback()
            raise


def _begin(db: p2node.Connection, statement: str) -> None:
    """Queries, savepoints and schema changes belong in the transaction too, and `sqlite3` would leave them out."""
    if not db.autocommit and not db.in_transaction and parse(statement).verb not in _OUTSIDE_TRANSACTIONS:
        db.begin()


def _kept(db: p2node.Connection, context: Any) -> tuple[str, tuple[str, ...]]:
    """If the statement creates Alembic's copy of a table, the original's placement clause and GRANTs."""
    change = context.compiled.statement if context is not None and context.isddl else None
    if not (isinstance(change, CreateTable) and (copy := change.element.name).startswith(_ALEMBICS_COPY)):
        return "", ()
    names = [name for (name,) in db.execute("SELECT name FROM p2_tables")]
    originals = [name for name in names if (_ALEMBICS_COPY + name)[:_ALEMBICS_LONGEST_NAME].lower() == copy.lower()]
    kept = {(placement_for_copy(db, name), grants_for_copy(db, name, copy)) for name in originals}
    if len(kept) > 1:
        raise p2node.NotSupportedError(
            "cannot tell which placement and grants to keep, "
            f"since Alembic's {copy} could be a copy of {' or '.join(originals)}"
        )
    return kept.pop() if kept else ("", ())


@contextmanager
def _sparing_children(db: p2node.Connection, context: Any) -> Iterator[None]:
    """Alembic rebuilds a table by copying and dropping it, and counts on foreign keys being off, as in `sqlite3`.

    With them on, the drop would delete the rows that refer to the table.
    """
    is_replaced = False
    if context is not None and context.isddl:
        change, notes = context.compiled.statement, context.root_connection.info
        if isinstance(change, CreateTable):
            notes[_ALEMBICS_COPY] = change.element.name
        elif isinstance(change, DropTable):
            copy = notes.pop(_ALEMBICS_COPY, "")  # Alembic cuts a long name short.
            is_replaced = copy.startswith(_ALEMBICS_COPY) and (_ALEMBICS_COPY + change.element.name).startswith(copy)
    if not is_replaced:
        yield
        return
    session = db._session  # A PRAGMA would do nothing inside the transaction.
    was_on = session.state.get("foreign_keys", True)
    session.state["foreign_keys"] = False
    try:
        yield
    finally:
        session.state["foreign_keys"] = was_on
