"""Declaring UDFs, finding them in files, and fingerprinting them."""
