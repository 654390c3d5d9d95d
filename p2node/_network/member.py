"""What nodes tell each other when they meet, and which of them must not talk."""

from typing import NamedTuple

from elements.state.sqlite import SERIES
from elements.values import ID, Value
from p2node._addresses import AddressError, split_address
from p2node._wire import ProtocolError, Rejected, has_types


class Member(NamedTuple):
    """How a node introduces itself."""

    address: str
    node_id: ID
    boot_count: int
    cluster_id: str  # Empty until it has joined.
    version: str
    modules: tuple[tuple[str, int, int], ...]  # The bundled ones that it runs: name, revision, oldest that it suits.
    sqlite: str = SERIES

    @classmethod
    def parse(cls, fields: Value) -> "Member":
        known = fields[: len(cls._fields)]  # A later version may say more.
        if not has_types(known, str, ID, int, str, str, tuple, str) or not all(
            has_types(module, str, int, int) for module in known[5]
        ):
            raise ProtocolError("a malformed greeting")
        try:
            split_address(known[0])
        except AddressError as error:
            raise ProtocolError(str(error)) from None
        return cls(*known)

    @property
    def has_database(self) -> bool:
        return any(name == "db" for name, _, _ in self.modules)

    def check(self, other: "Member") -> None:
        """Raise Rejected if the two must not talk. Without a database, there is little that mixing could harm."""
        if self.node_id == other.node_id and self.address != other.address:
            raise Rejected(f"{self.address} and {other.address} run on copies of one data directory")
        mine, theirs = ({name: rest for name, *rest in each.modules} for each in (self, other))
        if self.has_database or other.has_database:
            if self.cluster_id and other.cluster_id and self.cluster_id != other.cluster_id:
                raise Rejected(
                    f"{self.address} and {other.address} belong to different clusters, which never merge; "
                    "only a node with an empty data directory can join another cluster"
                )
            if self.sqlite != other.sqlite:
                raise Rejected(
                    f"{self.address} has SQLite {self.sqlite} and {other.address} has SQLite {other.sqlite}, which may "
                    "give other answers; install the same release of p2node, with the APSW that it asks for, on both"
                )
            if mine.keys() != theirs.keys():
                raise Rejected(
                    f"{self._running()} and {other._running()}; "
                    "every member of a database needs the same overlay and database.olg in --rules"
                )
        for name in mine.keys() & theirs.keys():
            (revision, oldest), (other_revision, other_oldest) = mine[name], theirs[name]
            if revision < other_oldest or other_revision < oldest:
                raise Rejected(
                    f"{self.address} (p2node {self.version}) has revision {revision} of the bundled module {name}, "
                    f"which does not work with revision {other_revision} on {other.address} (p2node {other.version}); "
                    "upgrade the older one"
                )

    def _running(self) -> str:
        return f"{self.address} runs {' and '.join(name for name, _, _ in self.modules) or 'no bundled module'}"
