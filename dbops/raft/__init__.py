"""Raft for every group. It is all in rules, but for weighing an entry and comparing reigns."""
