"""Shard a model over the ranks with torch's FSDP2."""
