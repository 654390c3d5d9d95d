"""Runs a node over TCP, under trio. `launch` starts it, and `driver` performs its effects."""
