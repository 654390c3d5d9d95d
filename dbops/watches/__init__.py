"""Continuous queries: the changes at each fragment, the filters that keep a result, and its way to subscribers."""
