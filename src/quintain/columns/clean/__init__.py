"""`clean`: each text without its boilerplate lines and personal addresses."""
