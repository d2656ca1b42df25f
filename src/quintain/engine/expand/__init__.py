"""Child tables: the rows that a UDF yields for each row of a parent table."""
