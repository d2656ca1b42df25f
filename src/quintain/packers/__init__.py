"""Assigns documents to blocks, given only their lengths. Everything here works on arrays, with no I/O."""
