"""Transactions: locks, two-phase commit and the write set."""
