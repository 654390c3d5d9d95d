"""The values that every layer shares: errors, the schema, key encodings, the catalog and what a statement needs."""
