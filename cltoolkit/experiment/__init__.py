"""The config schema, and building and running an experiment from a config."""
