"""The standing queries that run on a node."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import sha1
from typing import Any

from dbops.model.catalog import read_catalog
from dbops.model.packing import pack, unpack
from dbops.model.schema import LOCAL, fold
from dbops.storage.spool import Spool
from dbops.syntax.statement import parse
from dbops.syntax.text import with_views
from dbops.watches.journals import Journal
from elements.registry import element, function
from elements.runtime.stages import Context
from elements.values import ID, Fact, Row, Value

MAX_WATCH_CHARACTERS = 2**18  # The text is read again, and sent again, for as long as it is watched.


@dataclass
class StandingQuery:
    spec: Row
    journal: Journal  # Its state is of no use with another.
    tables: Sequence[int] = ()
    basis: Any = None  # All of the schema that its state depends on.
    is_incremental: bool = False
    is_new: bool = True  # Its state has not been through a cut.
    was_reset: bool = False  # Its last cut read all of some source's rows.
    places: dict[Any, tuple[int, int]] = field(default_factory=dict)  # In the tap of each source.
    mirror: Any = None
    ran_at: float = 0
    due_at: float = 0  # When its timer last asked for a run.
    parent: Row | None = None  # The Spec of the one that it feeds from,
    picks: Sequence[int] = ()  # the columns that it takes of that one's,
    arriving: Spool = field(default_factory=Spool)
    arrived: list[Spool] = field(default_factory=list)  # and the whole changes that it has yet to take in.

    def restart(self, tables: Sequence[int], basis: Any, is_incremental: bool) -> None:
        self.tables, self.basis, self.is_incremental = tables, basis, is_incremental
        self.is_new, self.places, self.mirror, self.parent, self.arrived = True, {}, None, None, []


class Running(dict[ID, StandingQuery]):
    """By key."""


@element
def StandingQueries(context: Context, event: Fact) -> None:
    """parentChanges(@N, Key, Batch, IsLast), parentLost(@N, Key), timeToRun(@N, Key), endQuery(@N, Key)"""
    running = context.shared(Running)
    if (query := running.get(event.fields[1])) is None:
        return
    if event.name == "endQuery":
        del running[event.fields[1]]
    elif event.name == "timeToRun":
        query.due_at = context.now
    elif query.parent and event.name == "parentLost":
        query.parent, query.basis = None, ()  # No schema gives that, so the next cut starts again.
    elif query.parent:
        query.arriving.add(event.fields[2])
        if event.fields[3]:
            query.arrived, query.arriving = [*query.arrived, query.arriving], Spool()


@function
def f_packed(values: Value) -> bytes | None:
    try:
        return pack([values]) if isinstance(values, tuple) else None
    except (TypeError, ValueError, OverflowError):
        return None


@function
def f_queryKey(spec: Row) -> ID | None:
    """The same whatever the blanks and comments, and the case of all that does not name the result's columns."""
    text, packed, every = spec
    try:
        if not isinstance(text, str) or len(text) > MAX_WATCH_CHARACTERS:
            return None
        (_,), parsed = unpack(packed), parse(text)
        text, words = parsed.sql, parsed.words
        start = next((word.start for word in words if word.key == "from" and not word.depth), len(text))
        rest = [word.key if word.kind == "bare" else word.text for word in words if word.start >= start]
        results = text[words[0].end : start].strip() if words else ""
        normal = pack(([word.key for word in words[:1]], results, rest, packed, every))
    except (TypeError, ValueError, OverflowError):
        return None
    is_timed_well = every is None or (isinstance(every, int | float) and 0 < every < 1e9)
    return ID(int.from_bytes(sha1(normal, usedforsecurity=False).digest())) if is_timed_well else None


@function
def f_namesLocal(catalog: bytes, text: str) -> bool:
    schema = read_catalog(catalog).schema
    _, mentions = with_views(schema, text)
    return any(table.placement == LOCAL and fold(table.name) in mentions for table in schema.tables)
