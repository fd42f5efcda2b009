"""The store: many images packed into a few memory-mapped files."""
