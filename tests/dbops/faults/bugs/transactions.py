"""Bugs in locking and committing."""

BUGS = {
    "readers do not wait for writers": (
        "IsHeld), Other != Txn,",
        "IsHeld), Other != Txn, Locks != [] && Locks[0].Mode % 2 == 1,",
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
        """tooEarly propose(@N, CATALOG, null, Command, Command) :-
            ready#insert{@N, Group: CATALOG, Changes: groupChanges{Beside: Command}},
            amend(define(_, _, Drafts), _) := Command, Drafts != [].
        applyBeside apply(""",
        "a transaction takes effect once and whole, or not at all",
    ),
    "a home that has lost its changes commits": (
        """decide(Txn, null, abort, [])) :-
                deciding{@N, Group: G, From, Why, Txn},""",
        "decide(Txn, null, commit, Others)) :- deciding{@N, Group: G, From, Why, Txn, Others},",
        "a transaction takes effect once and whole, or not at all",
    ),
    "a wounded attempt decides while its retry is queued": (
        "press(@N, Txn, Phase, G, Request), attempt{@N, Txn}, notin givenIn(@N, Txn).",
        "press(@N, Txn, Phase, G, Request), attempt{@N, Txn}.",
        "a transaction takes effect once and whole, or not at all",
    ),
    "a shared finish aborts": (
        "finishEach  conclude(@N, G, Txn, commit)",
        "finishEach  conclude(@N, G, Txn, abort)",
        "a transaction takes effect once and whole, or not at all",
    ),
    "a composite's components succeed when it fails": (
        'retry(@N, Txn, Cause == "conflict" ? Cause : "composite"),',
        "proceed(@N, Txn, null),",
        "a transaction takes effect once and whole, or not at all",
    ),
    "keyed updates hold no locks once they are computed": (
        "admitted{@N, Group: G, Txn, Locks, From, Holds: true, IsCurrent: true}.",
        """admitted{@N, Group: G, Txn, Locks: Wanted, From, Holds: true, Action, IsCurrent: true},
            Locks := f_name(Action) == "db::toWrite" && f_name(Action[0]) == "db::keyedUpdates" ? [] : Wanted.""",
        "a transaction takes effect once and whole, or not at all",
    ),
}
