"""Declaring a UDF, fingerprinting it, and calling it on rows."""
