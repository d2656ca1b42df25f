"""Where Quintain keeps its own files inside a table's folder. These names are part of the stored formats."""

import re

# The checkpoints of backfills and of ingests. They name data files that are not yet committed.
BACKFILL_CHECKPOINTS = "_quintain/checkpoints"
INGEST_CHECKPOINTS = "_quintain/ingest"
# The checkpoints of `expand`, in the child table.
EXPAND_CHECKPOINTS = "_quintain/expand"
# The results that a slow UDF has saved within its tasks.
SAVED_CALLS = "_quintain/calls"
CHECKPOINTS = BACKFILL_CHECKPOINTS, INGEST_CHECKPOINTS, EXPAND_CHECKPOINTS, SAVED_CALLS
# In a child table: the records of its parent, and of the parent's rows that it was made from.
PARENTS = "_quintain/parents"
# The checkpoints and files that one stage hands to the next.
SCRATCH = "_quintain/scratch"
# The rows on which a UDF failed.
FAILURES = "_quintain/failures"
# The lists of ingested files.
LEDGERS = "_quintain/sources"
# The key of the schema's metadata that names the current list.
LEDGER_KEY = "quintain:sources"
# The proofs that compacted columns are current.
PROOFS = "_quintain/vouchers"
# The hashes of purged documents, which every step leaves out.
TAKEDOWNS = "_quintain/takedowns"
# The rows in which a backfill has found a purged document, until they are purged too.
RETURNED = "_quintain/returned"
# The ids of the rows that `delete` removed, for the table's recipe.
DELETES = "_quintain/deletes"
# There while a purge is running or interrupted.
PURGING = "_quintain/purging.json"
# Where the table's children, exports and training runs are.
READERS = "_quintain/readers"
# The plans of streams in order 2, in a folder for each version of the table and choice of documents.
PLANS = "_quintain/plans"
# The hashes of the files outside the table that columns follow from.
WATCHED = "_quintain/watched"
# The indices that are still to be built again, after a backfill has changed their columns.
INDICES = "_quintain/indices"
# The start of a probe file's name. Workers look for one to check that they see the driver's storage.
PROBE = "_quintain/seen-"

# A purge removes every side file that the latest version does not need, except these, which hold no value of any row.
WITHOUT_ROWS = (
    *(LEDGERS, PROOFS, TAKEDOWNS, RETURNED, DELETES, PURGING, READERS, WATCHED, INDICES),
    *("_quintain/tokenizers", "_quintain/blocklists", "_quintain/eval_sets", "_quintain/checked_"),
)

INGEST_FILE = re.compile(r"[0-9a-f]{40}\.lance")
# What a kill leaves of an atomic write to a local disk.
TEMPORARY_FILE = re.compile(r"\.tmp[A-Za-z0-9]{6}")
