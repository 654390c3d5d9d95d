"""Changing the schema: tables, views, indexes and grants."""
