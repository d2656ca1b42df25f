"""Ablations: the same training on several choices of data, and a verdict on each."""
