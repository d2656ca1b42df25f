"""Looking at a table: figures and pictures."""
