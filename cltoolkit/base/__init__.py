"""What every other folder needs: errors, settings, keys, files and output. Loads no torch."""
