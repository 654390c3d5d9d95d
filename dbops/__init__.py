"""The database: database.olg with its parts, and the elements that they call. Importing this registers them."""

from dbops import replication, transactions
from dbops.access import watchers
from dbops.balancing import loads
from dbops.batch import code
from dbops.expiry import probes
from dbops.placement import functions
from dbops.query import execute, requests, system_tables
from dbops.stages import perform
from dbops.storage import digests, outflow, reflection, surveys, upkeep
from dbops.watches import journals, registry, tapping

# As for the overlay. It also covers the encodings of the catalog, of log entries and of plans.
REVISIONS = 2, 2

__all__ = [
    "REVISIONS",
    "code",
    "digests",
    "execute",
    "functions",
    "journals",
    "loads",
    "outflow",
    "perform",
    "probes",
    "reflection",
    "registry",
    "replication",
    "requests",
    "surveys",
    "system_tables",
    "tapping",
    "transactions",
    "upkeep",
    "watchers",
]
