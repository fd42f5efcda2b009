"""One module for each way in which samples are held."""
