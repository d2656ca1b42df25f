"""Lengths in, placements out. Arrays only, no I/O."""
