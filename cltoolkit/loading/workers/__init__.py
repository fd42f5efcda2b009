"""The `torch` backend: worker processes that run users' datasets and transforms."""
