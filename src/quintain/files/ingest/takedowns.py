"""`ingest` leaves out the rows that a table's takedowns name, by the same test as every step that makes text."""

from quintain.table.takedowns import Takedowns

__all__ = ["Takedowns"]
