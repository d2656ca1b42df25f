"""Computing columns: planning what is missing, running the UDFs, and committing their files."""
