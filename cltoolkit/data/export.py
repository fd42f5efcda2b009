"""Writes any dataset of images as a `.beton` file."""

import os
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any

from cltoolkit.base import files
from cltoolkit.base.console import progress_bar
from cltoolkit.base.errors import InputError, explained
from cltoolkit.base.threads import in_order
from cltoolkit.data.convert import as_dataset
from cltoolkit.data.formats.beton_format import load_ffcv
from cltoolkit.data.formats.beton_writer import for_ffcv, write_images
from cltoolkit.data.images.decoding import Encoding, ImageFile, checked
from cltoolkit.data.images.records import ImageRecord
from cltoolkit.data.source import Gatherable, Packable, Source
from cltoolkit.data.user_code.fixed_images import FixedImages

_THREADS = 8


def write_beton(images: Any, path: str | os.PathLike[str]) -> None:
    """Write a dataset for FFCV, with the fields "image" (RGBImageField) and "label" (IntField).

    Large JPEGs keep their bytes, and all other images are written as pixels.

    Args:
        images: `Dataset`, or a map-style torch dataset of RGB uint8 images that does not augment.
        path: The `.beton` file to write.
    """
    load_ffcv()
    images = as_dataset(images).compact()
    path = files.expand(path)
    if not len(images):
        raise InputError(f"There are no images to write to {path}. Give at least one.")
    fixed = {source: FixedImages(source) for source in images.user_sources}
    packables: dict[Source, Source] = {source: source for source in images.sources} | fixed
    reason = next(filter(None, (one.unsupported_reason for one in fixed.values())), None)
    if reason is not None or any(isinstance(source, Gatherable) for source in images.sources):
        raise InputError(
            f"{path} cannot be written: {reason or 'the samples are not images'}. Give a "
            "dataset of images without a transform."
        )
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file, such as {path / 'train.beton'}.")

    def unchecked() -> Iterator[ImageFile | ImageRecord]:
        sources = (packables[images.sources[place]] for place in images.source_of)
        for source, run in groupby(zip(sources, images.rows.tolist(), strict=True), itemgetter(0)):
            rows = [row for _, row in run]
            if isinstance(source, Packable):
                yield from source._images(rows, _THREADS)
            else:
                yield from (source[row].x for row in rows)

    def records() -> Iterator[ImageRecord]:
        found = in_order(lambda image: checked(image, Encoding()), unchecked(), _THREADS)
        with progress_bar() as show:
            for place, record in enumerate(found):
                show("Writing", place + 1, len(images), "")
                yield for_ffcv(record, place)

    labels = images.targets
    with explained(f"{path} cannot be written", "Choose another place."):
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(path) as unfinished:
            write_images(unfinished, records(), labels)
