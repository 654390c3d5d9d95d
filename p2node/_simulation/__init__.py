"""The second driver: the same nodes on virtual time, in one process."""
