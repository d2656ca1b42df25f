"""The model, its optimizers and one training step. Nothing here needs more than torch."""
