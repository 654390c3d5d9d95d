"""Indexes. A global one is a range table of its own, as Bubba's inverted files are, and has no protocol of its own."""
