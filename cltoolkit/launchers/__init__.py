"""Starting experiments: on several ranks here, and on SLURM."""
