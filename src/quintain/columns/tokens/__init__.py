"""`tokenize`: loads a tokenizer, stores it beside the table, and encodes text with it."""
