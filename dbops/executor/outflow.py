"""Outflow: keeps the batches that wait for credit. credits.olg decides when each leaves.

In:  spool(@N, Txn, To, Ticket, Batch), unspool(@N, Txn, To, Ticket, IsWanted).
Out: the batch, if it is still wanted.
"""

from collections.abc import Iterator
from functools import cached_property

import apsw

from dbops.model.errors import as_sql_error
from elements.codec import decode, encode
from elements.registry import element
from elements.runtime.stages import Context
from elements.values import Fact, Row


@element
class Outflow:
    def __init__(self, _: Context) -> None:
        pass

    @cached_property
    def _file(self) -> apsw.Connection:
        """A temporary file, so that a scan ends and lets go of its snapshot however slow its reader is."""
        file = apsw.Connection("")
        file.execute("PRAGMA journal_mode = MEMORY")
        file.execute("CREATE TABLE batches (receiver, ticket, batch, UNIQUE (receiver, ticket))")
        return file

    def __call__(self, event: Fact) -> Iterator[Row]:
        _, _, receiver, ticket, last = event.fields
        try:
            if event.name == "spool":
                self._file.execute("REPLACE INTO batches VALUES (?, ?, ?)", (receiver, ticket, encode(last)))
                return
            take = "DELETE FROM batches WHERE receiver = ? AND ticket = ? RETURNING iif(?, batch, NULL)"
            data = self._file.execute(take, (receiver, ticket, last)).get
        except apsw.Error as error:
            raise as_sql_error(error) from None
        if last:
            yield decode(data).fields
