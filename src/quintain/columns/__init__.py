"""The built-in columns. Their UDFs run on the same engine as a user's."""
