"""Opening a table, and knowing where its columns came from."""
