"""The border between a statement's local work and the protocols.

A statement runs as a generator, on the node that was asked. It yields what it needs; rules get that from the other
nodes and resume it with the answer. It knows nothing of leaders, messages, locks' queues or failures. When an attempt
cannot go on, its generator is closed and a new one starts from the top, so it must free what it holds in `finally`.
It fails by raising SqlError, and ends by returning Done.
"""

from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from random import Random
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from dbops.model.catalog import Catalog, Group
from dbops.model.connection_state import Pairs, updated
from dbops.model.schema import Schema
from elements.values import Fact

_Result = TypeVar("_Result")

# Takes one packed batch, within a step, and may raise SqlError. Unless that is of rows, it tells what progress it is.
Sink: TypeAlias = Callable[[bytes], "Progress | None"]

WHOLE = b""  # The start of every key: all of a fragment, and of every table in it.
MAX_KEY_LOCKS = 32  # For each fragment. Beyond that, one lock on the table's rows there is cheaper.
MAX_CHANGE_BYTES = 24 * 2**20  # For each fragment, so that a change fits in one frame.

# The modes of locks. A statement that writes takes EXCLUSIVE as it reads, and WRITING as it commits. A query that is
# all of its transaction takes GLANCE in place of SHARED, which clashes only with WRITING.
SHARED, EXCLUSIVE, GLANCE, WRITING = range(4)


class Lock(NamedTuple):
    key: bytes  # It covers every keys.lock_key that starts with this.
    mode: int


class Read(NamedTuple):
    group: Group
    locks: Sequence[Lock]
    scan: Any  # A storage.scans.Request, for the group's leader.
    sink: Sink
    is_small: bool = False  # A few lookups, which are tried within a step. Any other scan is a background job.
    cached_version: int | None = None  # The scan is skipped if the fragment is still at this version.
    position: bytes | None = None  # Where it starts, so that the balancer can tell which part of a fragment is hot.
    phase: str = ""  # For a scan that is sure to end, but may be silent for long. Its time counts as this progress.


class Found(NamedTuple):
    address: str  # Of the group's leader.
    version: int
    rows: int | None  # In all its tables, if they have been counted.


class Fetch(NamedTuple):
    """Lock and scan. Resumes, once every batch has gone to its sink, with a Found for each group.

    With `is_last`, the statement writes nothing and will read no more. The locks then go as early as they can, and
    it resumes only when all that it has read is known to be one consistent cut. Otherwise it must end with a last
    Fetch or a Commit, either of which may be empty, before it shows anything that it has read.
    """

    reads: Sequence[Read]
    is_last: bool


class Survey(NamedTuple):
    """Scan every member's own rows, and keep no locks. Resumes with the addresses of those that did not answer.

    Batches go straight to the sink. With `merge`, each node's rows are one batch that goes up the broadcast tree
    instead, and wherever batches meet, that Scan of one input makes them one.
    """

    scan: Any
    sink: Sink
    merge: Any = None
    members: Collection[str] | None = None  # Only these have rows that matter. No other is reported, or need be asked.


class PinCut(NamedTuple):
    """As a last Fetch that only pins snapshots for this execution, but through a tree. Its sites need no Enlist.

    Resumes with each group followed by its Found, or with None, having done nothing, if a tree is of no use.
    """

    execution: int
    locks: dict[Group, list[Lock]]


class Enlist(NamedTuple):
    """These nodes are sites of the execution with this number. The attempt ends if one of them is lost."""

    execution: int
    addresses: Sequence[str]


class Suspects(NamedTuple):
    """Resumes with the addresses of the sites that were lost lately, which are better not borrowed."""


class Perform(NamedTuple):
    """Run sections, each a number, a packed Task, and each node's Assignment. Resumes with a Report by number."""

    execution: int
    sections: Sequence[tuple[int, bytes, Sequence[Any]]]


class Dismiss(NamedTuple):
    """Free what the execution holds at its sites."""

    execution: int


class Nested(NamedTuple):
    """Run a request as a statement of its own. Resumes with its result, or raises its error."""

    request: Any


class Together(NamedTuple):
    """As Nested, for any number. It resumes when any that is under way ends. An error must end the attempt."""

    requests: Sequence[Any]


class Build(NamedTuple):
    """Fill a new table or index, and publish it. Resumes as Nested does."""

    draft: str
    definition: Fact


class Revisit(NamedTuple):
    """Scan the snapshots that this execution has pinned, each on the node with the address given."""

    execution: int
    reads: Sequence[tuple[str, Read]]


class Await(NamedTuple):
    """Resumes when a transaction's client has sent a step, or with True when its locks are in another's way."""


class Answer(NamedTuple):
    """Columns and Rows are for the transaction's step with this ID from now on. With an outcome, that step is over."""

    step: Any
    outcome: "Done | Exception | None" = None


class Restart(NamedTuple):
    """End the attempt."""

    cause: str


class Part(NamedTuple):
    group: Group
    locks: Sequence[Lock]
    write: Any  # What the group's leader is to check and log.


class Stage(NamedTuple):
    """Log one slice of provisional changes in each of these groups. A wrong guess has the same effect as in Commit."""

    parts: Sequence[Part]


class Commit(NamedTuple):
    """Apply all the parts, one for each group, or none. If a guess was wrong, the attempt ends and the next one has
    one more `collisions`.
    """

    parts: Sequence[Part]


class TakeKeys(NamedTuple):
    """From a table's counter (executor/counters.olg). Resumes with the key before them, which is at least `floor`."""

    group: Group
    counter: tuple[int, int]
    floor: int
    number: int
    spare: tuple[int, int] | None
    given: int = 0


class Refresh(NamedTuple):
    """Bring `Attempt.catalog` up to date with the catalog's leader. Resumes with whether that could be done."""


class Define(NamedTuple):
    """Make this the transaction's own schema, which `Attempt.catalog` has from then on. Only a Scope meets it."""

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


class Study(NamedTuple):
    """As Work, but the call is given a snapshot of this node's store."""

    call: Callable[[Any], Any]


class Inquire(NamedTuple):
    """Ask every live node. Resumes with their replies."""

    question: Fact


class Progress(NamedTuple):
    """So many more rows are through this phase. It resumes at once, and gives a patient statement its timeout anew."""

    phase: str  # One word, such as "writing".
    rows: int


class Columns(NamedTuple):
    """The statement returns rows, with these names. From here on, the attempt is the last."""

    names: Sequence[str]


class Rows(NamedTuple):
    """One batch of the result, of up to about 256 kB. Resumes when the client has room for more."""

    rows: Sequence[Sequence[Any]]
    packed: bytes | None = None  # The same, if that is at hand.


class Done(NamedTuple):
    changed: int = -1  # As sqlite3's rowcount.
    last_key: int | None = None  # As its lastrowid.
    missed: Sequence[str] = ()  # From Surveys.
    warnings: Sequence[str] = ()
    state: Pairs = ()  # The Options that it changes for its connection.


Need: TypeAlias = (
    Fetch | Survey | Enlist | Suspects | Perform | Dismiss | Nested | Build | Revisit | Await
    | Answer | Restart | Stage | Commit | Refresh | Define | Amend | Inspect | Work | Study | Inquire
    | PinCut | TakeKeys | Together | Progress | Columns | Rows
)  # fmt: skip
Steps: TypeAlias = Generator[Need, Any, _Result]


class Options(NamedTuple):
    """A connection's."""

    strategy: str = "auto"
    missed: str = "warn"
    reads: str = "current"
    direct: bool = False  # It was sent past its connection's own node, so only the short path may run it.
    again: Any = None  # Names the transaction that this one repeats.
    script: bool = False  # In place of parameters, it has the statements that follow it (gateway/scripts.py).
    patient: bool = False  # Its timeout starts anew with each progress.
    download: bool = False  # Rows that reach the gateway or leave it are progress, however they were made.
    hints: bool = False  # It wants to hear which node leads a key (model/routes.py).
    declared_types: bool = False  # Columns has (name, declared type) in place of each name.
    # Its state, which statements change by `Done.state`.
    foreign_keys: bool = True
    defer_foreign_keys: bool = False  # The client drops it when a transaction ends.
    recursive_triggers: bool = False
    legacy_alter_table: bool = False
    pragmas: Pairs = ()  # Those that are only remembered.
    last_insert_rowid: int = 0
    changes: int = 0
    total_changes: int = 0

    def after(self, done: Done) -> "Options":
        return Options(**updated(self._asdict(), done.state))

    def without_misses(self) -> "Options":
        """For a reader that nobody could warn, such as a write."""
        return self._replace(missed="error")


class Allotment(NamedTuple):
    """The keys above `floor`, up to `top`."""

    counter: tuple[int, int]
    floor: int
    top: int


class Allotments:
    """The keys that a statement has taken. They outlast an attempt, so that it gets the same when it runs again."""

    def __init__(self) -> None:
        self.made: list[Allotment] = []
        self._unclaimed: list[Allotment] = []

    def again(self) -> "Allotments":
        self._unclaimed = list(self.made)
        return self

    def claim(self, counter: tuple[int, int]) -> Allotment | None:
        if allotment := next((each for each in self._unclaimed if each.counter == counter), None):
            self._unclaimed.remove(allotment)
        return allotment


class Shared(Protocol):
    def __call__(self, kind: Callable[[], _Result], /) -> _Result: ...


@dataclass
class Attempt:
    txn: tuple[Any, ...]
    catalog: Catalog
    address: str
    now: float  # The system's time when it began, which is SQL's 'now'.
    clock: Callable[[], float]  # Monotonic, for durations. For use within steps only, like `random`.
    system_clock: Callable[[], float]  # For the later statements of a transaction.
    timeout_s: float
    random: Random
    shared: Shared  # shared(Class) is the node's one instance: pools and caches.
    collisions: int = 0
    setback: str | None = None  # Why the attempt before it ended.
    client: str | None = None  # The name on its client's key, if that may do only what was granted.
    admin: str | None = None  # The name on its client's key otherwise.
    options: Options = field(default_factory=Options)
    written: Any = None  # Its write set, in a transaction of several statements.
    is_query: bool = False  # It will write nothing, and read only for one statement.
    may_write: bool = False  # Of the statement that is running.
    has_read_schema: bool = False  # For a query, whose result no fragment's fence protects.
    snapshot: int = 0  # The execution whose snapshots it reads, if it does not take new ones.
    allotments: Allotments | None = None  # Of the statement that is running.
    ledger: Any = None  # Its dealings with the counters of keys, once it has any.
    orphans: Iterable[Any] = ()  # What pragma_foreign_key_check shows to its statement.
    is_trusted: bool = False  # Its SQL is the database's own, and may use private tables.
    started: float = field(init=False)  # By `clock`.
    committed: Catalog = field(init=False)  # `catalog`, without its transaction's own changes of the schema.
    is_cancelled: bool = field(default=False, init=False)
    interrupt: Callable[[], None] | None = field(default=None, init=False)  # Of its Work, from another thread.
    has_computed: bool = field(default=False, init=False)  # The SQL of its Work has run on since the last look.
    _executions: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        self.started, self.committed = self.clock(), self.catalog

    def next_execution(self) -> int:
        self._executions += 1
        return self._executions

    def execution(self, number: int) -> tuple[Any, ...]:
        return *self.txn, number


def intercepted(steps: Steps[_Result], meet: Callable[[Need], Steps[Any]]) -> Steps[_Result]:
    """The same steps, with `meet` in charge of each of their needs."""
    with closing(steps):
        try:
            need = next(steps)
            while True:
                try:
                    answer = yield from meet(need)
                except Exception as error:
                    need = steps.throw(error)
                else:
                    need = steps.send(answer)
        except StopIteration as stop:
            result: _Result = stop.value
            return result


def diverted(steps: Steps[_Result], take: Callable[[Sequence[Sequence[Any]]], None]) -> Steps[_Result]:
    """The same steps, with their rows going to `take` instead of to the client."""

    def meet(need: Need) -> Steps[Any]:
        if isinstance(need, Rows):
            take(need.rows)
        return None if isinstance(need, Rows | Columns) else (yield need)

    return intercepted(steps, meet)
