"""Classifiers: fitting a linear one, and scoring a table with that or with a published model."""
