"""Deleting the rows that have outlived their table's ttl."""
