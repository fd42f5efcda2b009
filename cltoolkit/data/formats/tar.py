"""Tar shards in WebDataset's layout: the members `KEY.jpg` and `KEY.cls` are one sample."""

import gzip
import io
import json
import lzma
import posixpath
import re
import tarfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from cltoolkit.base import stopping
from cltoolkit.base.errors import InputError
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.formats import folders
from cltoolkit.data.formats.shard_index import Compressed, Contents, Keep
from cltoolkit.data.formats.shards import ShardReader
from cltoolkit.data.labels import Column, MissingLabelError, parse_labels
from cltoolkit.data.locations import Location, Paths, Storage

_BREAKS = (tarfile.TarError, EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError)


def from_tar(
    paths: Paths,
    image: str | None = None,
    label: str = "cls",
    *,
    grey: bool = False,
    skip_bad: bool = False,
    cache_dir: Location | None = None,
    storage_options: Mapping[str, Any] | None = None,
    download_dir: Location | None = None,
    download_gigabytes: float | None = None,
) -> Dataset:
    """A dataset from tar shards in WebDataset's layout, which are indexed once and read in place.

    The members `001.jpg` and `001.cls` are one sample.

    Args:
        paths: A shard, a folder of them, a glob, a range such as `{000..127}`, or a list of those.
            Each is a path, or an fsspec URL such as `s3://bucket/train-{000..127}.tar`.
        image: The extension of each sample's image. Needed only if a sample has several.
        label: The extension of the member that holds its label, or "json:FIELD".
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
    return ShardReader(Tar.of(image, label), 1 if grey else 3, skip_bad, storage).read(paths)


@dataclass
class _Sample:
    extensions: list[str] = field(default_factory=list)
    images: dict[str, tuple[int, int]] = field(default_factory=dict)  # each member's span
    label: tuple[str, bytes] | None = None  # its member, and that one's bytes


@dataclass(frozen=True)
class Tar:
    image: str | None
    label: str
    json_field: str

    suffixes: ClassVar[tuple[str, ...]] = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")

    @classmethod
    def of(cls, image: str | None = None, label: str = "cls") -> "Tar":
        extension, _, json_field = label.partition(":")
        return cls(image and image.lstrip(".").lower(), extension.lstrip(".").lower(), json_field)

    def scan(self, path: Path, keep: Keep | None) -> Contents:
        try:
            samples = self._samples(path, keep)
        except (*_BREAKS, OSError) as error:
            if isinstance(error, OSError) and error.errno is not None:  # bz2's faults have none
                raise
            reason = str(error).splitlines()[0].rstrip(":")
            raise InputError(
                f"{path} is not a whole tar file: {reason}. Copy or write it again, or leave it "
                "out."
            ) from None
        patterns = {_pattern(key) for key, one in samples.items() if one.images}
        wanted = {
            k: one for k, one in samples.items() if one.images or self._is_meant(k, one, patterns)
        }
        if samples and not wanted:
            wanted = samples  # the error then says what it has in place of images
        titles = []
        spans = []
        label_titles = []
        labels = []
        for key, sample in wanted.items():
            self._check(path, key, sample)
            assert sample.label is not None
            ((name, span),) = sample.images.items()
            titles.append(f"member {name}")
            spans.append(span)
            label_titles.append(f"member {sample.label[0]}")
            labels.append(self._value(path, *sample.label))
        column = Column(labels, lambda row: f"{path}, {label_titles[row]}")
        return Contents(titles, spans, parse_labels(column))

    def _is_meant(self, key: str, sample: _Sample, patterns: set[str]) -> bool:
        """A label with no image is a fault. A lone note, not named as samples are, is no sample."""
        is_note = sample.extensions in (["json"], ["txt"]) and _pattern(key) not in patterns
        return sample.label is not None and not is_note

    def _samples(self, path: Path, keep: Keep | None) -> dict[str, _Sample]:
        samples: dict[str, _Sample] = {}
        with tarfile.open(path) as archive:
            if keep is None and not isinstance(archive.fileobj, io.BufferedReader):
                raise Compressed
            for name, member in _files(archive):
                folder, base = posixpath.split(name)
                stem, _, extension = base.partition(".")
                extension = extension.lower()
                key = posixpath.join(folder, stem)
                sample = samples.setdefault(key, _Sample())
                if extension in sample.extensions:
                    raise InputError(
                        f"{path} has the member {name} twice. Write it again, with a key of its "
                        "own for each sample."
                    )
                sample.extensions.append(extension)
                if extension == self.label:
                    sample.label = name, _bytes(archive, member)
                elif self._is_image(extension):
                    if keep is None and member.issparse():
                        raise Compressed
                    offset = keep(_bytes(archive, member)) if keep else member.offset_data
                    sample.images[name] = offset, member.size
        return samples

    def _is_image(self, extension: str) -> bool:
        return extension == self.image if self.image else f".{extension}".endswith(folders.SUFFIXES)

    def _check(self, path: Path, key: str, sample: _Sample) -> None:
        has = f"The sample {key} in {path} has {', '.join(f'.{e}' for e in sample.extensions)}"
        if not sample.images:
            raise InputError(
                f"{has}, but no {f'.{self.image}' if self.image else 'image'}. Add it, or name "
                "the image's extension with image=."
            )
        if len(sample.images) > 1:
            raise InputError(f"{has}, so several images. Name one extension with image=.")
        if sample.label is None:
            raise MissingLabelError(
                f"{has}, but no label .{self.label}. Add it, or name the label's extension with "
                'label=, as in label="txt" or label="json:FIELD".'
            )

    def _value(self, path: Path, name: str, data: bytes) -> Any:
        try:
            text = data.decode("utf-8-sig")
            value = json.loads(text) if self.label.endswith("json") else text
        except ValueError as error:
            raise InputError(
                f"{path} has a label that cannot be read, in member {name}: {error}. Write it "
                "again as UTF-8."
            ) from None
        if not self.json_field and not isinstance(value, dict):
            return value
        if not isinstance(value, dict) or self.json_field not in value:
            fields = ", ".join(value) if isinstance(value, dict) else "none"
            raise MissingLabelError(
                f"{path} has no label {self.json_field!r} in member {name}. Its fields are: "
                f'{fields}. Name one with label="json:FIELD".'
            )
        return value[self.json_field]


def _pattern(key: str) -> str:
    """What the keys of a shard's samples share: all but their numbers or hashes."""
    return re.sub(r"[0-9a-f]*[0-9][0-9a-f]*", "0", posixpath.basename(key))


def _files(archive: tarfile.TarFile) -> Iterator[tuple[str, tarfile.TarInfo]]:
    """Each visible file's name, and the member with its bytes, which a link shares."""
    seen: dict[str, tarfile.TarInfo] = {}
    for member in archive:
        stopping.check()
        name = posixpath.normpath(member.name)
        if member.isdir() or posixpath.basename(name).startswith(".") or "__MACOSX/" in name:
            continue
        target = seen.get(posixpath.normpath(member.linkname)) if member.islnk() else member
        if target is None or not target.isfile():
            raise InputError(
                f"{archive.name!s} has {name} as a link, without its bytes. Write the shard again "
                "with tar --dereference."
            )
        seen[name] = target
        yield name, target
    # tarfile takes a cut or damaged header for the end, and would leave out the rest in silence.
    stream: Any = archive.fileobj
    stream.seek(archive.offset)
    block = stream.read(2**20)
    if len(block) < tarfile.BLOCKSIZE:
        raise tarfile.ReadError("it is cut off")
    while block:
        if any(block):
            raise tarfile.ReadError(
                f"what follows byte {archive.offset:,} is damaged, or is a second archive"
            )
        block = stream.read(2**20)


def _bytes(archive: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    file = archive.extractfile(member)
    assert file is not None
    return file.read()
