"""Carries out a run: finds workers, runs the training loop on each, and records and shows its progress."""
