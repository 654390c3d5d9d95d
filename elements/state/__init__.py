"""What a node remembers: tables, views and the store."""
