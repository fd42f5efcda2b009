"""What runs inside a submitted job, on each of its ranks."""
