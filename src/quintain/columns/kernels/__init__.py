"""Compiled loops over text. Importing numba is slow, so UDFs import these only when they run."""
