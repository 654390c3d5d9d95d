"""A node's open streams, and the batons by which their clients come back to them."""

import secrets
from collections import OrderedDict
from dataclasses import dataclass, field

import trio

from p2node._keys.layout import Holder
from p2node._libsql.errors import HranaError
from p2node._libsql.stream import Stream
from p2node._network.driver import Driver

MAX_STREAMS = 1024
MAX_NODES_STORED_CHARACTERS = 64 * 2**20
_REMEMBERED_BATONS = 2**15
IDLE_S, IDLE_IN_TRANSACTION_S = 300, 30


@dataclass(eq=False)
class Lease:
    """A baton is the stream's key and a secret for one use, so a used baton is told from one whose stream is gone."""

    stream: Stream
    key: str = ""  # From its first baton on.
    secret: str = ""
    is_in_use: bool = True
    released: trio.lowlevel.ParkingLot = field(default_factory=trio.lowlevel.ParkingLot)


class Streams:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._by_key: dict[str, Lease] = {}
        self._idle: dict[Lease, float] = {}  # Since when, the oldest first.
        self._open: set[Lease] = set()
        self._expired: OrderedDict[str, None] = OrderedDict()  # The batons that were unused when their streams ended.

    def __len__(self) -> int:
        return len(self._open)

    async def acquire(self, baton: str | None, holder: Holder | None) -> Lease:
        """The caller must release it. Whatever this raises, nothing of the request has run."""
        if baton is None:
            return self._open_one(holder)
        key, _, secret = baton.partition(".")
        if (lease := self._by_key.get(key)) and lease.stream.holder == holder:
            if not (lease.secret and secrets.compare_digest(lease.secret.encode(), secret.encode())):
                raise HranaError("the baton has been used already", "BATON_REUSED")
            lease.secret = ""
            while lease.is_in_use:  # An answer has its baton before its rows.
                await lease.released.park()
            if lease in self._open:
                lease.is_in_use = True
                del self._idle[lease]
                return lease
        elif baton not in self._expired:  # A request with it may have committed, and clients retry on STREAM_EXPIRED.
            cause = "its stream was closed, or is of another node or an earlier start of this one"
            raise HranaError(f"invalid baton: {cause}", "BATON_INVALID")
        raise HranaError("the stream has expired: it was abandoned, or idle for too long", "STREAM_EXPIRED")

    def _open_one(self, holder: Holder | None) -> Lease:
        if len(self._open) >= MAX_STREAMS:  # Some clients never close a stream.
            if not (oldest := next((each for each in self._idle if not each.stream.in_transaction), None)):
                raise HranaError(f"the node is at its limit of {MAX_STREAMS:,} streams", "UNAVAILABLE", 503)
            self._close(oldest)
        lease = Lease(Stream(self._driver, holder))
        self._open.add(lease)
        return lease

    def next_baton(self, lease: Lease) -> str | None:
        if lease.stream.is_closed:
            return None
        lease.key, lease.secret = lease.key or secrets.token_urlsafe(12), secrets.token_urlsafe(24)
        self._by_key[lease.key] = lease
        return f"{lease.key}.{lease.secret}"

    def release(self, lease: Lease, *, goes_on: bool) -> None:
        lease.is_in_use = False
        if goes_on and not lease.stream.is_closed:
            lease.stream.end_request()
            self._idle[lease] = trio.current_time()
        else:
            self._close(lease)
        lease.released.unpark_all()

    def check_room_for(self, sql: str) -> None:
        if sum([lease.stream.stored_characters for lease in self._open]) + len(sql) > MAX_NODES_STORED_CHARACTERS:
            limit = f"its limit of {MAX_NODES_STORED_CHARACTERS >> 20} MiB of stored SQL"
            raise HranaError(f"the node is at {limit}", "SQL_STORE_TOO_MANY")

    def expire(self) -> None:
        now = trio.current_time()
        for lease, since in list(self._idle.items()):
            if now - since > (IDLE_IN_TRANSACTION_S if lease.stream.in_transaction else IDLE_S):
                self._close(lease)

    def _close(self, lease: Lease) -> None:
        self._open.remove(lease)
        self._idle.pop(lease, None)
        self._by_key.pop(lease.key, None)
        if lease.secret:
            self._expired[f"{lease.key}.{lease.secret}"] = None
            if len(self._expired) > _REMEMBERED_BATONS:
                self._expired.popitem(last=False)
        lease.stream.drop()
