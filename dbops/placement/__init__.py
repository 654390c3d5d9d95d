"""The catalog: who the members are, and where each fragment lives."""
