"""Serving a request on the node that was asked."""
