"""Bugs in locking and committing."""

BUGS = {
    "readers do not wait for writers": (
        "IsHeld), Other != Txn,",
        "IsHeld), Other != Txn, Locks[0][1] % 2 == 1,",
        "dependencies and real time form no cycle",
    ),
    "a participant in doubt aborts by itself": (
        "Result == ok(null) ? commit : abort",
        "abort",
        "a transaction takes effect once and whole, or not at all",
    ),
    "a transaction lets go of its locks between statements": (
        "// Doubt.",
        """letGoEarly release(@A, G, Txn), delete visited(@N, Txn, G, A) :- between(@N, Txn), visited(@N, Txn, G, A).
        // Doubt.""",
        "a transaction takes effect once and whole, or not at all",
    ),
    "new tables with rows appear when the catalog votes for them": (
        "applyBeside apply(",
        """tooEarly apply(@N, CATALOG, null, Command, Command) :-
            apply{@N, Group: CATALOG, Command: prepare{Promise: promise{Changes: groupChanges{Beside: Command}}}},
            amend(define(_, _, Drafts), _) := Command, Drafts != [].
        applyBeside apply(""",
        "a transaction takes effect once and whole, or not at all",
    ),
}
