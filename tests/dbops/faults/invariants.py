"""Checks that no property in the rules can make, since they look at the store or at what clients saw."""

from dbops.storage import copies


class Violation(AssertionError):
    def __init__(self, invariant, evidence):
        super().__init__(f"it does not hold that {invariant}: {evidence}")
        self.invariant = invariant


def require(holds, invariant, evidence):
    if not holds:
        raise Violation(invariant, evidence)


def compare_copies(sim, names):
    """Once the cluster is idle, all copies of a group hold the same rows and memos."""
    states = {}
    for name in names:
        disk = sim._host(name)._disk()
        for _, group, index in sim.table(name, "db::applied"):
            chunks, place = [], None
            while not chunks or place is not None:
                chunk, place = copies.read_chunk(disk, group, place)
                chunks.append(chunk)
            memos = {row[2:] for row in sim.table(name, "db::memo") if row[1] == group}
            if group != "local":
                first = states.setdefault(group, (index, memos, chunks, name))
                require(first[:2] == (index, memos), "copies have the same memos", (group, name, first[3]))
                require(first[2] == chunks, "copies have the same rows", (group, name, first[3]))
