"""Results as files. Where a format lacks one of SQLite's types, its module also holds the way back."""
