"""Fingerprint a run's objects and code, to detect a change on resume."""
