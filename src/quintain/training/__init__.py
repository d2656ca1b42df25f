"""Trains GPT-2 on a table. `train` plans a run, records it in a folder, and executes it under Ray Train."""
