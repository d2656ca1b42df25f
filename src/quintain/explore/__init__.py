"""Looking inside a table: SQL, search, single documents, packing statistics and the report."""
