"""The loader: an epoch's plan, the reader and `Stream`."""
