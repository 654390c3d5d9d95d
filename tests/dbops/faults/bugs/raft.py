"""Bugs in replication."""

BUGS = {
    "a copy starts at term 0": (
        "Snapshot), startTerm(@N, Group, Term) :-",
        "Snapshot), startTerm(@N, Group, 0 * Term) :-",
        "termBelowLog",
    ),
}
