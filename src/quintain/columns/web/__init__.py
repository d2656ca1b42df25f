"""Columns for pages from a crawl: their text, their domain, and whether a list blocks them."""
