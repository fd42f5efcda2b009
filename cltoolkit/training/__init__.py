"""The trainer: the loop, evaluation, checkpoints, preemption and logging."""

from cltoolkit.training.eval.results import Results
from cltoolkit.training.trainer import Trainer

__all__ = ["Results", "Trainer"]
