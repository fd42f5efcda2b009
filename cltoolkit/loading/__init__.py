"""The only place where loaders are made."""

from cltoolkit.loading.batch import Batch
from cltoolkit.loading.loader import Loader, make_loader

__all__ = ["Batch", "Loader", "make_loader"]
