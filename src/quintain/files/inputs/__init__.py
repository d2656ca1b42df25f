"""The files to ingest: listing them, splitting them into pieces, and mapping their columns to a table's."""
