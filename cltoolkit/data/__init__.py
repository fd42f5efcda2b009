"""Datasets: sources of images, and flat views of them."""

from cltoolkit.data.convert import concat, from_arrays
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.formats.beton import from_beton, write_beton
from cltoolkit.data.formats.file_lists import file_list
from cltoolkit.data.formats.folders import image_folder
from cltoolkit.data.formats.parquet import from_parquet
from cltoolkit.data.formats.rows import from_rows, from_tensors
from cltoolkit.data.formats.stores import from_store
from cltoolkit.data.formats.tar import from_tar
from cltoolkit.data.formats.tokens import from_tokens
from cltoolkit.data.published import fashion_mnist_sample, folder_splits
from cltoolkit.data.published.registry import load

Images = Dataset  # what the readers of images return

__all__ = [
    "Dataset",
    "Images",
    "concat",
    "fashion_mnist_sample",
    "file_list",
    "folder_splits",
    "from_arrays",
    "from_beton",
    "from_parquet",
    "from_rows",
    "from_store",
    "from_tar",
    "from_tensors",
    "from_tokens",
    "image_folder",
    "load",
    "write_beton",
]
