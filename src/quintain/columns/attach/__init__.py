"""Columns that are joined in from other files or tables."""
