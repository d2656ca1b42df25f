"""Deleting rows, and purging them for a takedown."""
