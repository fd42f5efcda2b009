"""Datasets: sources of images, and flat views of them."""

from cltoolkit.data.adapters import concat, from_arrays
from cltoolkit.data.folders import image_folder
from cltoolkit.data.images import Images

__all__ = ["Images", "concat", "from_arrays", "image_folder"]
