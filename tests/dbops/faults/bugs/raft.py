"""Bugs in replication."""

BUGS = {
    "commit without a majority": (
        "f_size(Matches) - QUORUM(Voters)",
        "f_size(Matches) - 1",
        "a leader has every applied entry",
    ),
    "a copy starts at term 0": (
        "Snapshot), startTerm(@N, Group, Term) :-",
        "Snapshot), startTerm(@N, Group, 0 * Term) :-",
        "no term is below its log's",
    ),
}
