"""Images whose pixels say which sample they are, and a real photograph."""

from functools import cache, lru_cache

import numpy as np
import torch
from matplotlib import cbook
from PIL import Image

import cltoolkit as cl
from tests.parts import require_ffcv


def noise(count, height=12, width=12, channels=3, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, height, width, channels), np.uint8)


def numbered(count, start=0, side=6, channels=3):
    """Every pixel of an image is its label, and labels count up from `start`."""
    labels = np.arange(start, start + count)
    pixels = np.broadcast_to(labels[:, None, None, None], (count, side, side, channels))
    return cl.data.from_arrays(pixels.astype(np.uint8), labels)


def shown(batch):
    """The number in each of a batch's `numbered` images."""
    return (batch.x.flatten(1).mean(1) * 255).round().long().tolist()


@cache
def _photograph():
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        return Image.open(file).convert("RGB")


def photo(width, height, mode="RGB"):
    """A photograph, shrunk to small sizes and tiled to large ones, so that it stays detailed."""
    return _photo(width, height, mode).copy()


@lru_cache(maxsize=64)
def _photo(width, height, mode):
    image = _photograph().convert(mode)
    if width <= image.width and height <= image.height:
        return image.resize((width, height))
    tiles = Image.new(mode, (width, height))
    for left in range(0, width, image.width):
        for top in range(0, height, image.height):
            tiles.paste(image, (left, top))
    return tiles


def folder_of(root, images, suffix=".png", start=0, **options):
    """Save `images`, arrays or PIL, as one class below `root`, and open that."""
    (root / "things").mkdir(parents=True, exist_ok=True)
    for number, image in enumerate(images, start):
        image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
        image.save(root / "things" / f"{number:04d}{suffix}", **options)
    return cl.data.image_folder(root)


def photo_folder(root, count, suffix=".jpg", **options):
    """Photographs of different sizes, too large for a store to keep raw by itself."""
    photos = [photo(190 + 7 * n, 170 - 3 * n).rotate(40 * n) for n in range(count)]
    return folder_of(root, photos, suffix, **options)


def epoch(groups, batch_size=8, **options):
    if "ffcv" in options.get("backend", ""):
        require_ffcv()
    with cl.make_loader(groups, batch_size, **options) as loader:
        return list(loader)


def column(batches, name="x"):
    return torch.cat([getattr(batch, name) for batch in batches])


def in_order(images, **options):
    """All of `images` as one tensor."""
    return column(epoch(images, len(images), **{"shuffle": False, "workers": 0} | options))


def as_floats(pixels):
    """uint8 [N, H, W, C] as a loader with no transform gives it."""
    return torch.tensor(np.asarray(pixels)).permute(0, 3, 1, 2) / 255


def assert_same(batches, expected, mean_error=None):
    """The same rows in the same batches. Pixels agree to rounding, or within `mean_error`."""
    assert [b.global_counts for b in batches] == [b.global_counts for b in expected]
    assert [b.local_counts for b in batches] == [b.local_counts for b in expected]
    for name in "y", "task", "id", "group", "index":
        assert torch.equal(column(batches, name), column(expected, name)), name
    if mean_error is None:
        torch.testing.assert_close(column(batches), column(expected))
    else:
        assert (column(batches) - column(expected)).abs().mean((1, 2, 3)).max() < mean_error
