"""Rows as files for other tools."""
