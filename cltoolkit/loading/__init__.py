"""The only place where loaders are made."""

from cltoolkit.loading.batch import Batch
from cltoolkit.loading.empty_batches import EmptySafeCollate
from cltoolkit.loading.loader import Loader, make_loader

__all__ = ["Batch", "EmptySafeCollate", "Loader", "make_loader"]
