"""Benchmarks. Each is the `command` of the folder with its name, imported only to run it. They share `harness`."""

BENCHMARKS = {
    "messages": "The cost of lookups, broadcasts, aggregates and joins against ring size.",
    "chord": "The overlay at scale, under failure and under churn.",
    "engine": "The rule engine against SQLite and hand-written Python.",
    "balance": "How evenly a range table stays spread, and at what cost.",
    "store": "The replicated store against etcd and SQLite.",
    "everyday": "Indexed queries, large writes, index builds and scripts against SQLite, at two sizes.",
    "tpch": "Queries derived from TPC-H against SQLite and DuckDB, speed-up and scale-up.",
    "orders": "Order entry against SQLite, its messages at scale, reads beside scans, and overload.",
    "watch": "The delay, cost and sharing of continuous queries, and their effect on writes.",
    "batch": "A batch job against one transaction for each record, its conflicts and its memory.",
}
