"""The columns of the tables that describe the cluster."""

COLUMNS = {
    "p2_cluster": ("nodes INTEGER", "live INTEGER", "settled INTEGER"),
    "p2_nodes": ("address TEXT", "id TEXT", "state TEXT", "holds_replicas INTEGER", "version TEXT", "certificate TEXT"),
    "p2_grants": ("table_name TEXT", "client TEXT", "privilege TEXT"),
    "p2_revoked": ("name TEXT",),
    "p2_installed": ("name TEXT", "node TEXT", "state TEXT", "error TEXT"),
    "p2_tables": (
        "name TEXT",
        "placement TEXT",
        "partition_by TEXT",
        "replicas INTEGER",
        "max_nodes INTEGER",
        "fragments INTEGER",
        "ttl INTEGER",
        "ttl_column TEXT",
        "clause TEXT",
        "id INTEGER",
    ),
    "p2_fragments": (
        *("fragment INTEGER", "contents TEXT", "replicas INTEGER"),
        *("nodes TEXT", "voters INTEGER", "live INTEGER"),
    ),
    "p2_replicas": ("table_name TEXT", "fragment INTEGER", "node TEXT", "role TEXT", "rows INTEGER", "heat REAL"),
    "p2_moves": ("table_name TEXT", "kind TEXT", "fragment INTEGER", "source TEXT", "target TEXT"),
    "p2_queries": (
        *("node TEXT", "client TEXT", "sql TEXT", "seconds REAL", "attempts INTEGER"),
        *("phase TEXT", "rows INTEGER"),
    ),
    "p2_streams": ("node TEXT", "sql TEXT", "runs TEXT", "feeds_from TEXT", "subscribers INTEGER"),
    "p2_jobs": (
        *("job TEXT", "run TEXT", "state TEXT", "records INTEGER", "waiting INTEGER"),
        *("rejected INTEGER", "output INTEGER", "started REAL", "finished REAL"),
    ),
    "p2_rules": (
        *("node TEXT", "rule TEXT", "file TEXT", "line INTEGER"),
        *("runs INTEGER", "derived INTEGER", "failed INTEGER", "seconds REAL"),
    ),
}
