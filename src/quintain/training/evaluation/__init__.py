"""Measures a trained model on texts and on multiple-choice questions, as lm-evaluation-harness does."""
