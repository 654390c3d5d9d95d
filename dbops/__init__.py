"""The database: database.olg with its parts, and the elements that they call. Importing this registers them."""

import dbops.cluster.functions
import dbops.cluster.loads
import dbops.executor.operators
import dbops.executor.outflow
import dbops.executor.perform
import dbops.executor.reflection
import dbops.executor.surveys
import dbops.expiry.probes
import dbops.gateway.execute
import dbops.gateway.requests
import dbops.gateway.system_tables
import dbops.jobs.code
import dbops.raft.functions
import dbops.storage.digests
import dbops.storage.upkeep
import dbops.txn.locks
import dbops.watches.journals
import dbops.watches.registry
import dbops.watches.tapping
import dbops.watches.vetting

# As for the overlay. It also covers the encodings of the catalog, of log entries and of plans.
REVISIONS = 2, 2
