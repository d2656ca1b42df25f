"""The files to ingest: finding them, cutting them into pieces, and fitting their columns to a table."""
