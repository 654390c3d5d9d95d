"""Running a request from the node that was asked."""
