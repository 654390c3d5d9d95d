"""Backups as plain SQLite files: from a cluster or from its data directories, and back into a cluster."""
