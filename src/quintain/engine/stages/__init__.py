"""Checkpointed map, shuffle and reduce, which every step is built from."""
