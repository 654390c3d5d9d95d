"""A running program: the node, its step, its timers and its effects."""
