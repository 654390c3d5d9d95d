"""Bugs in what may leave a node before its sync."""

BUGS = {
    "a stamp is shown before it is synced": (
        "Count: integer) key(Node) durable.",
        "Count: integer) key(Node) deferred. early stamp(@N, L, T, C + 1) :- beat{@N}, stamp(@N, L, T, C).",
        "no rule fails and no node stops itself",
    ),
}
