"""Decides which tokens each step holds. It reads the lengths of documents, and never their tokens."""
