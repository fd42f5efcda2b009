"""Datasets: sources of images, and flat views of them."""

from cltoolkit.data.adapters import concat, from_arrays
from cltoolkit.data.beton import from_beton
from cltoolkit.data.file_lists import file_list
from cltoolkit.data.folders import image_folder
from cltoolkit.data.images import Images

__all__ = ["Images", "concat", "file_list", "from_arrays", "from_beton", "image_folder"]
