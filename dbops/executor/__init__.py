"""Running queries and writes, and moving their rows."""
