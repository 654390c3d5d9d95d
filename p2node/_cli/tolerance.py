"""Whether a cluster can lose a node."""

from p2node._client.connection import Connection

NO_TOLERANCE = "this cluster can tolerate no failure: that takes three live nodes with a copy of each fragment"

# A table that asks for fewer than three copies is not meant to outlast a failure. The catalog, with null, always is.
_SPARE_VOTERS = "SELECT min(live - voters / 2 - 1) FROM p2_fragments WHERE replicas IS NULL OR replicas >= 3"


def tolerated_failures(db: Connection) -> int:
    """How many of the live nodes may fail, whichever they are, with every fragment keeping its majority."""
    ((spare,),) = db.execute(_SPARE_VOTERS)
    return max(int(spare), 0)
