"""Uses a trained model: loads it, generates text, and converts it to and from Hugging Face."""
