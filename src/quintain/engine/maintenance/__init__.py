"""Caring for a table: its status, dropping columns, compacting it and reclaiming space."""
