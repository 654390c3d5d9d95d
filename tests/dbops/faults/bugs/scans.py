"""Bugs in pinning a cut through a tree."""

BUGS = {
    "a node in a wave unlocks before all have pinned": (
        "confirmOwn  callOwn(@N, G, forWave(Ticket, Txn, Number), toValidate(Txn)) :-",
        """unlockEarly release(@N, G, Txn) :- outcome(@N, G, forWave{Txn}, ok(_)).
        due(@N, Ticket, [G]),
        sys::after(@N, [Ticket, G], 0, outcome(@N, G, forWave(Ticket, Txn, Number), ok(null))) :-""",
        "dependencies and real time form no cycle",
    ),
}
