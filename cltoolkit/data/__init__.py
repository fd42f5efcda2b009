"""Datasets: sources of images, and flat views of them."""

from cltoolkit.data.adapters import concat, from_arrays
from cltoolkit.data.beton import from_beton
from cltoolkit.data.file_lists import file_list
from cltoolkit.data.folders import image_folder
from cltoolkit.data.images import Images
from cltoolkit.data.published import fashion_mnist_sample, folder_splits

__all__ = [
    "Images",
    "concat",
    "fashion_mnist_sample",
    "file_list",
    "folder_splits",
    "from_arrays",
    "from_beton",
    "image_folder",
]
