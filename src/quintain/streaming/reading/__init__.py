"""Reads the planned tokens and images from the table in background threads, and builds the batches."""
