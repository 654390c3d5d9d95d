"""Bugs in the short path for one key. Each also has a scene of its own in test_keyed_races.py."""

BUGS = {
    "a get ignores a commit under way": (
        "Writer.Try != FLIGHT_TRY",
        "Writer.Try == FLIGHT_TRY",
        "dependencies and real time form no cycle",
    ),
    "a put ignores a lock": (
        "CLASHING(G, f_flatten(Locks), _, _)",
        "CLASHING(G, f_slice(f_flatten(Locks), 0, 0), _, _)",
        "a transaction takes effect once and whole, or not at all",
    ),
    "a put in doubt is run again": (
        '(Result != "doubt" && Result != "gone")',
        '(Result != "gone")',
        "a transaction takes effect once and whole, or not at all",
    ),
}
