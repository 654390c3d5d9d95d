"""Connections to a node, real or simulated."""
