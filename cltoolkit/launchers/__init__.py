"""Starting experiments: on several ranks here, and on SLURM."""

from cltoolkit.launchers.submission import submit

__all__ = ["submit"]
