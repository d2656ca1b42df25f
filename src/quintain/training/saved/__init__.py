"""Uses a trained model: loads it, generates text, evaluates it, and converts it to and from Hugging Face."""
