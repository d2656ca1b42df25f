"""GPT-2, its training step and loop, and the Ray Train launcher."""
