"""What needs all rows at once: repeated documents."""
