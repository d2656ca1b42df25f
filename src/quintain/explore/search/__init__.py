"""`search`: finds documents by their words, their meaning or both."""
