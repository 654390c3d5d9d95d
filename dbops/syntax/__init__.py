"""Reading a statement's text."""
