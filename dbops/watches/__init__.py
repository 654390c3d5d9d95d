"""Watches: the changes at each fragment, the standing queries that keep a result, and its way to subscribers."""
