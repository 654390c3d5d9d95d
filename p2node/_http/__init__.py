"""A node's HTTP server, for the status page and for libSQL's protocol, and who may use it."""
