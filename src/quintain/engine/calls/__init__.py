"""Calling UDFs, and checking what they return."""
