"""The border between a statement's local work and the protocols.

A statement runs as a generator, on the node that was asked. It yields what it needs; rules get that from the other
nodes and resume it with the answer. It knows nothing of leaders, messages, locks' queues or failures. When an attempt
cannot go on, its generator is closed and a new one starts from the top, so it must free what it holds in `finally`.
It fails by raising SqlError, and ends by returning Done.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any, NamedTuple, TypeAlias, TypeVar

from dbops.placement.catalog import Catalog, Group, SpanChange
from dbops.sql.schema import Schema
from elements.values import Fact

_Result = TypeVar("_Result")

Sink: TypeAlias = Callable[[bytes], None]  # Takes one packed batch of rows, within a step. It may raise SqlError.

WHOLE = b""  # In place of a key: all of a fragment, and of every table in it.
MAX_KEY_LOCKS = 32  # For each fragment. Beyond that, one lock on the whole is cheaper.
MAX_CHANGE_BYTES = 24 * 2**20  # For each fragment, so that a change fits in one frame.


class Lock(NamedTuple):
    key: bytes  # Equal for equal primary keys of one table, or WHOLE.
    exclusive: bool


class Read(NamedTuple):
    group: Group
    locks: Sequence[Lock]
    scan: bytes  # For storage.scans.scan, at the group's leader.
    sink: Sink
    is_small: bool = False  # A few key lookups, which run within a step. Any other scan is a background job.
    cached_version: int | None = None  # The scan is skipped if the fragment is still at this version.
    position: bytes | None = None  # Where it starts, so that the balancer can tell which part of a fragment is hot.


class Fetch(NamedTuple):
    """Lock and scan. Resumes, once every batch has gone to its sink, with the version that each read saw.

    With `is_last`, the statement writes nothing and will read no more. The locks then go as early as they can, and
    it resumes only when all that it has read is known to be one consistent cut. Otherwise it must end with a last
    Fetch or a Commit, either of which may be empty, before it shows anything that it has read.
    """

    reads: Sequence[Read]
    is_last: bool


class Survey(NamedTuple):
    """Scan every member's own rows, without locks. Resumes with the addresses of those that did not answer.

    Batches go straight to the sink. With `merge`, each node's rows are one batch that goes up the broadcast tree
    instead, and wherever batches meet, storage.scans.merge makes them one.
    """

    scan: bytes
    sink: Sink
    merge: bytes | None = None


class Share(NamedTuple):
    """Scan those of these groups that this node leads, without locks."""

    groups: Sequence[Group]
    scan: bytes
    sink: Sink


class Part(NamedTuple):
    group: Group
    locks: Sequence[Lock]  # Those that the statement does not hold yet.
    guesses: bytes | None  # Keys that it took to be absent without looking, for storage.changes.checked.
    changes: bytes  # For storage.changes.apply, on every copy.
    span: tuple[int, Sequence[SpanChange]] | None = None  # The group's new span epoch, and what the catalog must hear.


class Commit(NamedTuple):
    """Apply all the parts, one for each group, or none. If a guess was wrong, the attempt ends and the next one has
    one more `collisions`.
    """

    parts: Sequence[Part]


class Refresh(NamedTuple):
    """Bring `Attempt.catalog` up to date with the catalog's leader. Resumes with whether that could be done."""


class Define(NamedTuple):
    """Replace `Attempt.catalog`'s schema, and make and drop fragments to match. If another change came first, the
    attempt ends. Afterwards, `Attempt.catalog` is the new one.
    """

    schema: Schema


class Amend(NamedTuple):
    """Apply a change that is safe to repeat to the catalog. Afterwards, `Attempt.catalog` is the new one."""

    change: Fact


class Inspect(NamedTuple):
    """Resumes with the rows of a system table: one of query.system_tables.COLUMNS."""

    table: str


class Work(NamedTuple):
    """Call this outside the step, in another thread. Resumes with its result, or raises what it raised.

    The generator is not closed while the call runs, so the call must watch `Attempt.is_cancelled`.
    """

    call: Callable[[], Any]


class Columns(NamedTuple):
    """The statement returns rows, with these names. From here on, the attempt is the last."""

    names: Sequence[str]


class Rows(NamedTuple):
    """One batch of the result, of up to about 256 kB. Resumes when the client has room for more."""

    rows: Sequence[Sequence[Any]]


class Done(NamedTuple):
    changed: int = -1  # As sqlite3's rowcount.
    last_key: int | None = None  # As its lastrowid.
    missed: Sequence[str] = ()  # From Surveys.
    warnings: Sequence[str] = ()


Need: TypeAlias = Fetch | Survey | Share | Commit | Refresh | Define | Amend | Inspect | Work | Columns | Rows
Steps: TypeAlias = Generator[Need, Any, _Result]


@dataclass
class Attempt:
    catalog: Catalog
    address: str
    now: float  # Seconds since 1970, or since a simulation began.
    timeout_s: float
    random: Random  # For use within steps only.
    shared: Callable[[Callable[[], Any]], Any]  # shared(Class) is the node's one instance: pools and caches.
    collisions: int = 0
    is_cancelled: bool = field(default=False, init=False)
