"""Columns that a language model writes."""
