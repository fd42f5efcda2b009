"""From the bytes of an image file to upright uint8 pixels."""

import io
import struct
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image

from cltoolkit.base.errors import InputError
from cltoolkit.data.images.records import ENCODED, JPEG, RAW, ImageRecord, checksum

MAX_PIXELS = 80_000_000
# With store = "auto", images up to this many bytes of pixels are kept raw.
SMALL_IMAGE_BYTES = 128 * 128 * 3
_HEIF_MARKS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
_TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Encoding(NamedTuple):
    """How images are kept in a store."""

    store: str = "auto"
    max_side: int | None = None


class ImageFile(NamedTuple):
    """The bytes of an image file, which have not been checked yet."""

    data: bytes
    title: str  # for messages
    channels: int
    keeps_bytes: bool = False  # with store = "auto", however small the image is

    @classmethod
    def read(cls, path: Path, channels: int) -> "ImageFile":
        try:
            return cls(path.read_bytes(), str(path), channels)
        except OSError as error:
            raise _unreadable(str(path), error.strerror) from None


def checked(image: ImageFile | ImageRecord, encoding: Encoding, once: bool = False) -> ImageRecord:
    """Check that an image decodes, and return it as `encoding` would keep it.

    With `once`, pixels that the check has decoded are returned, so as not to decode them again.
    """
    if isinstance(image, ImageRecord):
        return image
    if image.keeps_bytes and encoding.store == "auto":
        encoding = encoding._replace(store="jpeg")
    try:
        if not image.data:
            raise OSError("the file is empty")
        return _encode(image.data, image.channels, encoding, once)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or error
        if isinstance(error, Image.UnidentifiedImageError):
            reason = "its format is unknown"
            if image.data[4:12] in _HEIF_MARKS:
                reason = "Pillow does not decode HEIF, so convert it to JPEG"
        raise _unreadable(image.title, reason) from None


def _unreadable(title: str, reason: object) -> InputError:
    return InputError(
        f"{title} cannot be read as an image: {reason}. Replace or remove it, or skip such "
        "files with benchmark.skip_bad = true (skip_bad=True in Python)."
    )


def _encode(data: bytes, channels: int, encoding: Encoding, once: bool) -> ImageRecord:
    image = _open(data)
    width, height = image.size
    small = width * height * channels <= SMALL_IMAGE_BYTES
    raw = encoding.store == "raw" or (encoding.store == "auto" and small)
    is_jpeg = image.format in ("JPEG", "MPO")
    if encoding.max_side is not None and max(width, height) > encoding.max_side:
        image = _upright(image, channels)
        image.thumbnail((encoding.max_side,) * 2, Image.Resampling.BILINEAR, reducing_gap=None)
        if raw or not is_jpeg:
            return ImageRecord.raw(_as_array(image))
        smaller = io.BytesIO()
        image.save(smaller, "JPEG", quality=95)
        return _encode(smaller.getvalue(), channels, Encoding("jpeg"), once)
    if raw:
        return ImageRecord.raw(_as_array(_upright(image, channels)))
    stored = np.frombuffer(bytearray(data), np.uint8)
    # A lossless JPEG has no quantisation tables. libjpeg can neither scale nor crop it.
    is_usual = is_jpeg and image.mode in ("RGB", "L") and getattr(image, "quantization", None)
    if is_usual and _turn(image) is None and channels == 3:
        if _libjpeg_accepts(image, data):
            return ImageRecord(stored, height, width, 3, JPEG, checksum(stored))
        image = _open(data)  # Pillow names the fault, or has been told to bear with it
    image = _upright(image, channels)
    if once:
        return ImageRecord.raw(_as_array(image))
    return ImageRecord(stored, image.height, image.width, channels, ENCODED)


def _libjpeg_accepts(image: Any, data: bytes) -> bool:
    """Whether the kernels may be given this JPEG. On a fault, their libjpeg ends the process.

    `image.load()` cannot tell, since ImageFile.LOAD_TRUNCATED_IMAGES makes it pass any fault.
    """
    image.draft(image.mode, (1, 1))  # an eighth of the size finds the same faults sooner
    try:
        Image.frombytes(image.mode, image.size, data, "jpeg", image.mode, "", *image.decoderconfig)
    except ValueError:
        return False
    return True


def _open(data: Any) -> Image.Image:
    image = Image.open(io.BytesIO(data))
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(
            f"it has {image.width} x {image.height} pixels, and the limit is {MAX_PIXELS:,}"
        )
    return image


# Our own limit is lower, and is an error.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def _turn(image: Image.Image) -> Image.Transpose | None:
    """What sets the image upright. Unreadable EXIF data is no reason to refuse its pixels."""
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (OSError, SyntaxError, TypeError, ValueError, struct.error):
        return None


def _upright(image: Image.Image, channels: int) -> Image.Image:
    image.load()
    white = _white_of(image) if image.mode.startswith(("I", "F")) else None
    if (turn := _turn(image)) is not None:
        image = image.transpose(turn)
    if white is not None:  # Pillow would clip deep greys at 255, not scale them
        scaled = np.nan_to_num(np.asarray(image, np.float32) * (255 / white))
        image = Image.fromarray(np.rint(scaled.clip(0, 255)).astype(np.uint8))
    elif image.has_transparency_data:  # as viewers show it; hidden pixels can be any colour
        white_sheet = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white_sheet, image.convert("RGBA"))
    elif image.mode == "LAB":
        image = image.convert("RGB")
    return image.convert("RGB" if channels == 3 else "L")


def _white_of(image: Image.Image) -> int:
    """What the file's format says is white. Judged by its pixels, each file would have its own."""
    bits = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))[0]
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format != "TIFF"):
        return 2**bits - 1
    values = np.nan_to_num(np.asarray(image), posinf=0, neginf=0)
    if image.mode == "F" and values.min() >= 0 and values.max() <= 1:
        return 1
    raise ValueError(
        f"it holds 32-bit or signed values from {values.min():g} to {values.max():g}, and nothing "
        "says which is white. Scale all such files alike, to 16 bits or to floats from 0 to 1"
    )


def _as_array(image: Image.Image) -> np.ndarray:
    return np.array(image).reshape(image.height, image.width, -1)


def pixels_of(image: ImageFile | ImageRecord) -> np.ndarray:
    """Decode an image to uint8 [height, width, channels]."""
    sample = checked(image, Encoding("raw"))
    if sample.kind == RAW:
        return sample.data.reshape(sample.height, sample.width, sample.channels)
    try:
        return _as_array(_upright(_open(sample.data), sample.channels))
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(
            f"A stored image no longer decodes ({error}). Write its .beton file again, or delete "
            "the store from the cache folder."
        ) from None


def as_pixels(x: Any) -> np.ndarray | None:
    """What a user's dataset gave, as uint8 [height, width, channels], or None if it is not that."""
    if isinstance(x, Image.Image):
        return _as_array(x) if x.mode in ("L", "RGB") else None
    if isinstance(x, torch.Tensor) and x.dtype == torch.uint8 and x.ndim == 3 and len(x) in (1, 3):
        return x.permute(1, 2, 0).numpy()
    if isinstance(x, np.ndarray) and x.dtype == np.uint8 and x.shape[2:] in ((), (1,), (3,)):
        return x.reshape(*x.shape[:2], -1) if x.ndim > 1 else None
    return None
