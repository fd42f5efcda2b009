"""Object storage: files at fsspec URLs, which are downloaded into a cache on each node."""
