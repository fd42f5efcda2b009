"""Run the model over datasets without training, and compute the metrics."""
