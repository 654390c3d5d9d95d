"""Records why each tuple of a simulation exists, and explains why one does or does not."""
