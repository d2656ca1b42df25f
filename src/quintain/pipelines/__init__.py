"""Several steps, in order."""
