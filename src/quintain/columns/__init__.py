"""Built-in UDFs, which run on the same engine as a user's."""
