"""Cut the package's sample from full Fashion-MNIST. The same input gives the same files."""

import argparse
import gzip
import struct
from pathlib import Path

import numpy as np

from cltoolkit import InputError
from cltoolkit.data import Images, published

SAMPLE = Path(__file__).resolve().parents[1] / "cltoolkit" / "data" / "published" / "sample"
PER_CLASS = {"train": 500, "t10k": 100}


def first_of_each_class(images: Images, count: int) -> Images:
    chosen = [np.flatnonzero(images.targets == label)[:count] for label in range(10)]
    if min(map(len, chosen)) < count:
        raise InputError(f"A class has fewer than {count} images. Give the full dataset.")
    return images.subset(np.sort(np.concatenate(chosen)))


def write_idx(path: Path, values: np.ndarray) -> None:
    header = struct.pack(f">4B{values.ndim}I", 0, 0, 8, values.ndim, *values.shape)
    path.write_bytes(gzip.compress(header + values.astype(np.uint8).tobytes(), mtime=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a folder with the four IDX files")
    parser.add_argument("--out", type=Path, default=SAMPLE, help="default: the package's folder")
    arguments = parser.parse_args()
    try:
        splits = zip(PER_CLASS.items(), published.fashion_mnist(arguments.folder), strict=True)
        samples = {name: first_of_each_class(images, count) for (name, count), images in splits}
    except InputError as error:
        parser.error(str(error))
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name, sample in samples.items():
        pixels = np.stack([sample[row][0][0].numpy() for row in range(len(sample))])
        write_idx(arguments.out / f"{name}-images-idx3-ubyte.gz", pixels)
        write_idx(arguments.out / f"{name}-labels-idx1-ubyte.gz", sample.targets)


if __name__ == "__main__":
    main()
