"""Checks of your own strategies and datasets, for your tests."""

from cltoolkit.testing.datasets import check_dataset
from cltoolkit.testing.strategies import check_strategy

__all__ = ["check_dataset", "check_strategy"]
