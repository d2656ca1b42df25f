"""`report`: one HTML file about a table."""
