"""The database: database.olg with its parts, and the elements that they call. `dbops.database` registers those.

The client shares the parser in `dbops.syntax`, so this module imports nothing.
"""

# As for the overlay. It also covers the encodings of the catalog, of log entries and of plans.
REVISIONS = 2, 2
