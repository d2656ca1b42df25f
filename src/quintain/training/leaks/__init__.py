"""Keeps the documents that a model is measured on apart from those that it is trained on."""
