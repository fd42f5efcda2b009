"""Writes FFCV's file format as a stream, in this process.

FFCV's own writer hangs when one of its workers fails, compresses a JPEG a second time, and must
know the largest sample in advance.
"""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cltoolkit.base.errors import InputError
from cltoolkit.data.images.decoding import pixels_of
from cltoolkit.data.images.records import ADDRESS, COLUMNS, ENCODED, RAW, ImageRecord

JPEG_MODE, RAW_MODE = 0, 1  # of an RGBImageField
PAGE_BYTES = 2**23  # FFCV's default
MAX_SIDE = 2**16 - 1


def write_file(
    path: Path,
    fields: Mapping[str, Any],
    samples: Iterable[ImageRecord],
    count: int,
    values_of: Callable[[int, ImageRecord, int], tuple[Any, ...]],
    keys: np.ndarray | None = None,
) -> None:
    """Write up to `count` samples.

    `values_of(row, sample, offset)` gives what each of `fields` holds for that sample. With
    `keys`, a segment's index lies between the samples and the allocation table, where FFCV does
    not look.
    """
    from ffcv import types

    type_ids = {kind: number for number, kind in types.TYPE_ID_HANDLER.items()}
    descriptors = np.zeros(len(fields), types.FieldDescType)
    for descriptor, (name, field) in zip(descriptors, fields.items(), strict=True):
        descriptor["type_id"] = type_ids[type(field)]
        descriptor["name"][: len(name)] = list(name.encode())
    metadata = np.zeros(count, types.get_metadata_type(list(fields.values())))
    allocations = np.zeros(count, types.ALLOC_TABLE_TYPE)
    records = np.zeros((count, COLUMNS), np.int64)
    page_bytes = PAGE_BYTES
    offset = types.HeaderType.itemsize + descriptors.nbytes + metadata.nbytes
    with path.open("wb") as file:
        for row, sample in enumerate(samples):
            size = sample.data.size
            # No sample may cross a page's edge. Doubling the pages only takes edges away.
            while size > page_bytes:
                page_bytes *= 2
            if offset % page_bytes + size > page_bytes:
                offset += -offset % page_bytes
            file.seek(offset)
            file.write(sample.data.data)
            metadata[row] = values_of(row, sample, offset)
            allocations[row] = row, offset, size
            records[row] = sample.record()
            records[row, ADDRESS] = offset
            offset += size
        count = row + 1  # a signal may have ended the samples early
        metadata = metadata[:count]
        allocations = allocations[:count]
        if keys is not None:
            offset += file.write(np.hstack([records, keys])[:count].astype("<i8").tobytes())
        file.write(allocations.tobytes())
        header = np.zeros(1, types.HeaderType)
        header[0] = types.CURRENT_VERSION, len(fields), page_bytes, count, offset
        file.seek(0)
        file.write(header.tobytes() + descriptors.tobytes() + metadata.tobytes())


def write_images(
    path: Path, samples: Iterable[ImageRecord], labels: np.ndarray, keys: np.ndarray | None = None
) -> None:
    """Write a file that any FFCV program opens. Each sample has been through `for_ffcv`."""
    from ffcv.fields import IntField, RGBImageField

    def values_of(row: int, sample: ImageRecord, offset: int) -> tuple[Any, ...]:
        mode = RAW_MODE if sample.kind == RAW else JPEG_MODE
        return (mode, sample.width, sample.height, offset), labels[row]

    fields = {"image": RGBImageField(), "label": IntField()}
    write_file(path, fields, samples, len(labels), values_of, keys)


def for_ffcv(sample: ImageRecord, row: int) -> ImageRecord:
    """The sample as an RGBImageField can hold it. Plain JPEGs keep their bytes."""
    if sample.channels != 3:
        raise InputError(
            f"Image {row} is grey, and FFCV's RGBImageField holds only RGB. Give the images three "
            "channels, or load them with the packed backend."
        )
    if max(sample.height, sample.width) > MAX_SIDE:
        raise InputError(
            f"Image {row} has {sample.width} x {sample.height} pixels, and FFCV's limit for a side "
            f"is {MAX_SIDE:,}. Shrink it, as loader.max_side does."
        )
    # FFCV decodes only plain, upright JPEGs.
    return ImageRecord.raw(pixels_of(sample)) if sample.kind == ENCODED else sample
