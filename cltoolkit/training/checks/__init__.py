"""Refuse a model, strategy or dataset that would give a wrong result."""
