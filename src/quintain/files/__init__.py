"""File formats and ingest."""
