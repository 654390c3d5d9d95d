"""The rows of fragments and of LOCAL tables, in the node's store."""
