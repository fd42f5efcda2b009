"""The `ffcv` backend. No other folder of the loader imports FFCV."""
