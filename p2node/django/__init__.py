"""The Django backend, `"ENGINE": "p2node.django"`: Django's own for SQLite, over a p2node connection."""
