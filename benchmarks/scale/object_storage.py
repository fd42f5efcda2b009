"""Tar shards from S3, beside the same shards on disk.

Run: python -m benchmarks.scale.object_storage [s3://BUCKET/PREFIX]

It uploads into a new folder below the URL, and deletes that folder at the end. Without a URL, it
starts the tests' server on the loopback address.
"""

import argparse
import io
import logging
import tarfile
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import fsspec
import numpy as np
import torch
from PIL import Image
from torchvision.transforms import v2

import cltoolkit as cl
from cltoolkit.base.console import log

TRANSFORM = v2.Compose(
    [
        v2.RandomResizedCrop(224),
        v2.RandomHorizontalFlip(),
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
    ]
)


def _write_shard(path: Path, images: int, seed: int) -> None:
    random = np.random.default_rng(seed)
    with tarfile.open(path, "w") as archive:
        for number in range(images):
            coarse = Image.fromarray(random.integers(0, 256, (48, 64, 3), np.uint8))
            coarse.resize((500, 375)).save(jpeg := io.BytesIO(), "JPEG", quality=90)
            for extension, data in ("jpg", jpeg.getvalue()), ("cls", b"%d" % (number % 10)):
                member = tarfile.TarInfo(f"{number:06}.{extension}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))


@contextmanager
def _uploaded(folder: Path, prefix: str | None) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the URL of a copy of `folder`, and its storage options."""
    with ExitStack() as stack:
        options: dict[str, Any] = {}
        if prefix is None:
            from tests.data import s3_server

            if not s3_server.WEED.exists():
                raise SystemExit(f"Give a URL, or {s3_server.REMEDY}.")
            server = stack.enter_context(s3_server.serving())
            prefix = f"s3://{s3_server.BUCKET}"
            options = {"endpoint_url": server.endpoint, **s3_server.OWNER}
        url = f"{prefix.rstrip('/')}/cltoolkit-benchmark-{uuid.uuid4().hex}"
        files, _ = fsspec.url_to_fs(url, **options)
        for path in folder.iterdir():
            files.pipe_file(f"{url}/{path.name}", path.read_bytes())
            stack.callback(files.rm_file, f"{url}/{path.name}")
        yield url, options


def _start(place: str, **settings: Any) -> tuple[float, Any]:
    """Return the seconds until the first batch, and the loader."""
    started = time.perf_counter()
    loader = cl.make_loader(cl.data.from_tar(place, **settings), 64, transform=TRANSFORM)
    next(iter(loader))
    return time.perf_counter() - started, loader


def _epoch_seconds(loader: Any) -> float:
    started = time.perf_counter()
    for _ in loader:
        pass
    return time.perf_counter() - started


def compare(prefix: str | None = None, shards: int = 8, images: int = 500, rounds: int = 9) -> None:
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder = Path(name, "shards")
        folder.mkdir()
        for number in range(shards):
            _write_shard(folder / f"{number:03}.tar", images, number)
        url, options = stack.enter_context(_uploaded(folder, prefix))
        _start(str(folder / "000.tar"), cache_dir=Path(name, "warm-up"))  # loads the kernels
        places = {"Disk": str(folder), "S3": url}
        cold, warm, loaders = {}, {}, {}
        for kind, place in places.items():
            settings = {"cache_dir": Path(name, kind), "storage_options": options}
            cold[kind] = _start(place, **settings)[0]
            warm[kind], loaders[kind] = _start(place, **settings)
            _epoch_seconds(loaders[kind])
        epochs: dict[str, list[float]] = {kind: [] for kind in places}
        for turn in range(rounds):
            for kind in sorted(places, reverse=turn % 2 == 1):
                epochs[kind].append(_epoch_seconds(loaders[kind]))
        megabytes = sum(path.stat().st_size for path in folder.iterdir()) / 1e6
    print(f"{shards * images:,} images in {shards} shards, {megabytes:,.0f} MB.\n")
    print("| From | Cold start, s | Warm start, s | Warm epoch, s |")
    print("|---|---|---|---|")
    for kind in places:
        print(f"| {kind} | {cold[kind]:.2f} | {warm[kind]:.2f} | {median(epochs[kind]):.2f} |")
    ratios = [remote / local for remote, local in zip(epochs["S3"], epochs["Disk"], strict=True)]
    print(
        f"\nA warm epoch from S3 takes {median(ratios):.2f} times as long as one from disk "
        f"({min(ratios):.2f} to {max(ratios):.2f} in {rounds} rounds; target: at most 1.10)."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", help="a prefix that you can write to")
    parser.add_argument("--shards", type=int, default=8)
    parser.add_argument("--images", type=int, default=500, help="in each shard")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    log.setLevel(logging.WARNING)
    compare(arguments.url, arguments.shards, arguments.images, arguments.rounds)
