"""The one lexer and parser, which the client shares, and what SQLite makes of a definition."""
