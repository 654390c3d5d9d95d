"""Runs a node over TCP, under trio. `launch` sets it up, `process` runs it, and `driver` performs its effects."""
