"""Parquet files with a column of image files, as bytes or as Hugging Face's {bytes, path}."""

import json
import mmap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import xxhash

from cltoolkit.base import stopping
from cltoolkit.base.errors import InputError
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.formats.shard_index import Compressed, Contents, Keep
from cltoolkit.data.formats.shards import ShardReader
from cltoolkit.data.labels import Column, Labels, parse_labels
from cltoolkit.data.locations import Location, Paths, Storage

_BATCH_ROWS = 64
_BUFFER_BYTES = 2**20  # without one, pyarrow holds a whole row group in memory
_BINARY = ("binary", "large_binary", "binary_view")


def from_parquet(
    paths: Paths,
    image: str = "image",
    label: str = "label",
    *,
    grey: bool = False,
    skip_bad: bool = False,
    cache_dir: Location | None = None,
    storage_options: Mapping[str, Any] | None = None,
    download_dir: Location | None = None,
    download_gigabytes: float | None = None,
) -> Dataset:
    """A dataset from Parquet files, which are indexed once. It needs pyarrow.

    The images are read in place, unless their column is compressed.

    Args:
        paths: A file, a folder of them, a glob, a range such as `{000..127}`, or a list of those.
            Each is a path, or an fsspec URL such as `s3://bucket/train`.
        image: The column with the bytes of image files, or with Hugging Face's `bytes` and `path`.
        label: The column with whole numbers from 0, or with class names.
        grey: Whether the images come out with one channel, and not as RGB.
        skip_bad: Whether to leave out images that do not decode, and not to refuse them.
        cache_dir: The folder that keeps the index. By default it is `CLTOOLKIT_CACHE`, or else the
            user's cache.
        storage_options: For a URL: the arguments of its fsspec filesystem, such as `endpoint_url`.
        download_dir: For a URL: the folder that keeps the downloads. By default it is `cache_dir`.
        download_gigabytes: The most that the downloads there may take. By default it is half of
            the space that they could.
    """
    storage = Storage(cache_dir, storage_options, download_dir, download_gigabytes)
    return ShardReader(Parquet(image, label), 1 if grey else 3, skip_bad, storage).read(paths)


@dataclass(frozen=True)
class Parquet:
    image: str = "image"
    label: str = "label"

    suffixes: ClassVar[tuple[str, ...]] = (".parquet", ".parq", ".pq")

    def scan(self, path: Path, keep: Keep | None) -> Contents:
        try:
            import pyarrow
            import pyarrow.parquet
        except ImportError:
            raise InputError(f"Reading {path} needs pyarrow. Run: pip install pyarrow") from None
        try:
            with (
                path.open("rb") as stream,
                pyarrow.parquet.ParquetFile(
                    stream,
                    buffer_size=_BUFFER_BYTES,
                    pre_buffer=False,
                    page_checksum_verification=True,
                ) as file,
            ):
                return self._contents(path, file, keep)
        except (pyarrow.ArrowException, OSError) as error:
            if isinstance(error, OSError) and error.errno is not None:  # pyarrow's own have none
                raise
            reason = " ".join(str(error).split()).rstrip(".")
            raise InputError(
                f"{path} is not a whole Parquet file: {reason}. Copy or write it again, or leave "
                "it out."
            ) from None

    def _contents(self, path: Path, file: Any, keep: Keep | None) -> Contents:
        schema = file.schema_arrow
        for argument, column in ("image", self.image), ("label", self.label):
            if column not in schema.names:
                raise InputError(
                    f"{path} has no column {column!r}. It has {', '.join(schema.names)}. Name one "
                    f"with {argument}=."
                )
        leaf = self._leaf(path, schema.field(self.image).type)
        values = file.read([self.label], use_threads=False).column(0).to_pylist()
        titles = [f"row {row}" for row in range(len(values))]
        labels = parse_labels(Column(values, lambda row: f"{path}, row {row} of {self.label!r}"))
        if (classes := self._class_names(schema)) is not None:
            if labels.values.max(initial=0) >= len(classes):
                raise InputError(
                    f"{path} has the label {labels.values.max()}, but names only {len(classes)} "
                    "classes. Write it again with a name for each."
                )
            labels = Labels(labels.values, tuple(classes))
        spans: list[tuple[int, int]] = []
        with path.open("rb") as raw, mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ) as data:
            if _is_joined(data, file.metadata):
                raise InputError(
                    f"{path} is several Parquet files joined into one, as by cat, and only a part "
                    "of it can be read. Give the files themselves, as a folder or a glob."
                )
            for group in range(file.num_row_groups):
                place = keep or _finder(data, file.metadata.row_group(group), leaf)
                for image in _images(file, group, leaf):
                    if image is None:
                        raise InputError(
                            f"{path} has no image bytes in row {len(spans)} of {self.image!r}. "
                            "Write it again with the images embedded, not only their paths."
                        )
                    spans.append((place(image), len(image)))
        return Contents(titles, spans, labels)

    def _leaf(self, path: Path, kind: Any) -> str:
        """Parquet's name for the column of bytes."""
        if str(kind) in _BINARY:
            return self.image
        fields = [kind.field(number) for number in range(kind.num_fields)]
        if any(field.name == "bytes" and str(field.type) in _BINARY for field in fields):
            return f"{self.image}.bytes"
        raise InputError(
            f"The column {self.image!r} of {path} holds {kind}, not the bytes of image files. "
            "Name another with image=, or read other rows with cltoolkit.data.from_rows."
        )

    def _class_names(self, schema: Any) -> list[str] | None:
        """Those of Hugging Face's ClassLabel."""
        metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        features = metadata.get("info", {}).get("features") or {}
        is_numbered = "int" in str(schema.field(self.label).type)
        return features.get(self.label, {}).get("names") if is_numbered else None


def _is_joined(data: mmap.mmap, metadata: Any) -> bool:
    """The last file's footer then points into the first, which may well be readable."""
    end = 0
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            start = chunk.dictionary_page_offset or chunk.data_page_offset
            end = max(end, start + chunk.total_compressed_size)
    return data.find(b"PAR1PAR1", end) >= 0


def _images(file: Any, group: int, leaf: str) -> Iterator[bytes | None]:
    for batch in file.iter_batches(_BATCH_ROWS, [group], [leaf], use_threads=False):
        stopping.check()
        for value in batch.column(0).to_pylist():
            yield value["bytes"] if isinstance(value, dict) else value


def _finder(data: mmap.mmap, group: Any, leaf: str) -> Keep:
    """A function that finds each of a row group's images in the file, in their order.

    pyarrow does not tell where a value lies. Searching for its bytes needs no knowledge of pages
    and encodings, and is quick, since each follows the last. It also finds those that a codec
    has left as they were.
    """
    chunks = (group.column(number) for number in range(group.num_columns))
    chunk = next(chunk for chunk in chunks if chunk.path_in_schema == leaf)
    position = chunk.dictionary_page_offset or chunk.data_page_offset
    end = position + chunk.total_compressed_size
    offsets: dict[bytes, int] = {}  # a dictionary page holds a repeated image only once

    def find(image: bytes) -> int:
        nonlocal position
        digest = xxhash.xxh3_128_digest(image)
        if digest not in offsets:
            offsets[digest] = data.find(image, position, end)
            if offsets[digest] < 0:
                raise Compressed
            position = offsets[digest] + len(image)
        return offsets[digest]

    return find
