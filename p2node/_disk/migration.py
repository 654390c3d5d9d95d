"""Brings a store of an older format up to date. The old file stays whole until the new one takes its name."""

import re
from contextlib import closing, suppress
from pathlib import Path
from typing import NoReturn

import apsw

from dbops.storage.layout import rebuild_time_indexes
from elements.codec import MAX_FRAME_BYTES, decode
from p2node._disk.store_file import CHECKSUM_BYTES, FORMAT_VERSION, connect, make_private, read_format, stamp_checksums
from p2node._syncing import sync_file, sync_folder


def migrate(file: Path) -> None:
    """From format 1, which had no checksums, and whose indexes on expressions came from any SQLite."""
    new = file.with_name("migrating.sqlite")
    try:
        with closing(connect(file, is_writable=True)) as old:
            _copy(old, new)
            stamp_checksums(new, old.pragma("page_size"))
            old.pragma("journal_mode", "DELETE")  # Or its write-ahead log might be taken for the new file's.
        with closing(connect(new, is_writable=True)) as connection:
            connection.pragma("journal_mode", "OFF")
            _reindex(connection)
            _drop_unsendable_entries(connection)
            connection.pragma("user_version", FORMAT_VERSION)
            read_format(connection, new)
            connection.execute("SELECT count(*) FROM dbstat").fetchall()  # It reads every page, and so tests it.
        sync_file(new)
        new.replace(file)
        sync_folder(file.parent)
    finally:
        new.unlink(missing_ok=True)


def _copy(old: apsw.Connection, new: Path) -> None:
    """An index is copied as it is, so the functions and collations that a plugin gave it need only names."""
    old.collation_needed(lambda connection, name: connection.create_collation(name, _never_called))
    named: set[str] = set()
    while True:
        for leftover in new.parent.glob(f"{new.name}*"):
            leftover.unlink()
        make_private(new)
        try:
            old.execute("VACUUM INTO ?", (f"{new.as_uri()}?reserve={CHECKSUM_BYTES}",))
            return
        except apsw.SQLError as error:
            if not (unknown := re.fullmatch(r"no such function: (.*)", str(error))) or unknown[1] in named:
                raise
            named.add(unknown[1])
            old.create_scalar_function(unknown[1], _never_called, deterministic=True)


def _never_called(*_: object) -> NoReturn:
    raise apsw.SQLError("a plugin's function is needed to copy its table")


def _reindex(connection: apsw.Connection) -> None:
    rebuild_time_indexes(connection)
    query = """SELECT DISTINCT list.name FROM sqlite_master AS t, pragma_index_list(t.name) AS list,
        pragma_index_xinfo(list.name) WHERE t.type = 'table' AND t.name NOT GLOB 'rows_*' AND (cid = -2 OR partial)"""
    for (name,) in list(connection.execute(query)):
        with suppress(apsw.SQLError):  # It calls a function of a plugin's, which is no part of SQLite.
            connection.execute('REINDEX "{}"'.format(name.replace('"', '""')))


def _drop_unsendable_entries(connection: apsw.Connection) -> None:
    """An entry too large for a frame reached no other replica, so it never committed, and blocks all that follow."""
    if not connection.table_exists("main", "durable_rows"):
        return
    query = "SELECT slot, row FROM durable_rows WHERE name = ? AND length(row) > ?"
    applied = {
        group: index for _, row in connection.execute(query, ("db::applied", 0)) for _, group, index in [decode(row)]
    }
    for _, unsendable in list(connection.execute(query, ("db::log", MAX_FRAME_BYTES))):
        _, group, index, *_ = decode(unsendable)
        entries = [(slot, *decode(row)[1:3]) for slot, row in connection.execute(query, ("db::log", 0))]
        doomed = [(slot,) for slot, other, later in entries if other == group and later >= index > applied[group]]
        connection.executemany("DELETE FROM durable_rows WHERE slot = ?", doomed)
