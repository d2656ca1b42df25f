"""From files to rows of a table."""
