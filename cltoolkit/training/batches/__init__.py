"""Turn a phase's groups, views and replay buffers into batches."""
