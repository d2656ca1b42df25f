"""`decontaminate`: finds the documents that overlap with an evaluation set."""
