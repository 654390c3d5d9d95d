"""The tables that describe the cluster."""

COLUMNS = {
    "p2_cluster": ("nodes INTEGER", "live INTEGER", "settled INTEGER"),
    "p2_nodes": ("address TEXT", "id TEXT", "state TEXT", "holds_replicas INTEGER"),
    "p2_replicas": ("table_name TEXT", "fragment INTEGER", "node TEXT", "role TEXT", "rows INTEGER", "heat REAL"),
    "p2_queries": ("node TEXT", "client TEXT", "sql TEXT", "seconds REAL", "attempts INTEGER"),
    "p2_rules": (
        *("node TEXT", "rule TEXT", "file TEXT", "line INTEGER"),
        *("runs INTEGER", "derived INTEGER", "failed INTEGER", "seconds REAL"),
    ),
}
