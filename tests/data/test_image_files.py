"""Whatever cameras, scanners and editors save comes out upright and in the right colours."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

import cltoolkit as cl
from tests.data.layouts import labels_shown, write_class_folders

# Four blocks of colour, wider than tall, so that every turn and flip shows.
BLOCKS = np.array([[[220, 30, 30], [30, 200, 60]], [[40, 60, 210], [240, 230, 120]]], np.uint8)
COLOUR = Image.fromarray(BLOCKS.repeat(16, 0).repeat(32, 1))
GREY = COLOUR.convert("L")


@pytest.fixture
def decode(tmp_path):
    """Save an image or bytes as the one file of a dataset, and give it back as [H, W, C]."""

    def decode(image, name, grey=False, **options):
        path = tmp_path / "things" / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(image) if isinstance(image, bytes) else image.save(path, **options)
        return cl.data.image_folder(tmp_path, grey=grey)[0][0].permute(1, 2, 0).numpy()

    return decode


def assert_looks_like(pixels, image):
    expected = np.asarray(image.convert("RGB"))
    assert (pixels.shape, pixels.dtype) == (expected.shape, np.uint8)
    assert np.abs(pixels.astype(int) - expected)[8::16, 8::16].max() <= 6


def png(width, height, depth, colour_type, rows):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = chunk(b"IHDR", struct.pack(">2I5B", width, height, depth, colour_type, 0, 0, 0))
    data = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + header + data + chunk(b"IEND", b"")


@pytest.mark.parametrize(
    ("mode", "name", "options"),
    [
        ("RGB", "a.JPG", {}),
        ("RGB", "progressive.jpg", {"progressive": True}),
        ("RGB", "phone.jpg", {"format": "MPO", "save_all": True, "append_images": [GREY.copy()]}),
        ("RGB", "really_png.JPEG", {"format": "PNG"}),
        ("RGB", "really_jpeg.png", {"format": "JPEG"}),
        ("RGB", "a.bmp", {}),
        ("RGB", "a.webp", {"quality": 95}),
        ("RGB", "a.tif", {"compression": "tiff_lzw"}),
        ("RGB", "pages.tiff", {"save_all": True, "append_images": [GREY.copy()]}),
        ("CMYK", "a.jpg", {}),
        ("CMYK", "a.tif", {}),
        ("LAB", "a.tif", {}),
        ("RGBA", "a.png", {}),
        ("P", "a.png", {}),
        ("P", "moving.gif", {"save_all": True, "append_images": [GREY.copy()]}),
    ],
)
def test_colour_files_decode_to_their_colours(decode, mode, name, options):
    image = COLOUR.quantize(4) if mode == "P" else COLOUR.convert(mode)
    assert_looks_like(decode(image, name, **options), COLOUR)


@pytest.mark.parametrize(("mode", "name"), [("L", "a.jpg"), ("LA", "a.png"), ("1", "scan.tif")])
def test_grey_files_decode_to_three_equal_channels(decode, mode, name):
    image = GREY.convert(mode, dither=Image.Dither.NONE)
    assert_looks_like(decode(image, name), image)


@pytest.mark.parametrize("image", [GREY, COLOUR], ids=["grey", "colour"])
def test_grey_gives_one_channel_and_leaves_grey_files_unchanged(decode, image):
    assert np.array_equal(decode(image, "a.png", grey=True), np.asarray(GREY)[..., None])


@pytest.mark.parametrize(
    ("dtype", "white", "name"),
    [
        ("<u2", 65535, "a.png"),
        ("<u2", 65535, "a.pgm"),
        (">u2", 65535, "a.tif"),
        ("<f4", 1, "a.tif"),
    ],
)
def test_deep_greys_are_scaled_not_clipped(decode, dtype, white, name):
    values = (np.asarray(GREY) * (white / 255)).astype(dtype)
    assert_looks_like(decode(Image.fromarray(values), name), GREY)


def test_16_bit_colour_is_scaled_not_clipped(decode):
    rows = [row.tobytes() for row in (np.asarray(COLOUR, np.uint16) * 257).astype(">u2")]
    assert_looks_like(decode(png(*COLOUR.size, 16, 2, rows), "a.png"), COLOUR)


@pytest.mark.parametrize("mode", ["RGBA", "P"])
def test_transparent_pixels_are_white_whatever_colour_they_hide(decode, mode):
    expected = COLOUR.copy()
    expected.paste("white", (0, 0, 32, 16))
    if mode == "P":
        image = COLOUR.quantize(4)
        image.info["transparency"] = image.getpixel((0, 0))
    else:
        image = COLOUR.convert("RGBA")
        image.paste((220, 30, 30, 0), (0, 0, 32, 16))
    assert_looks_like(decode(image, "a.png"), expected)


# What a camera stores for an upright scene, under each EXIF orientation.
STORED = {
    1: lambda scene: scene,
    2: lambda scene: scene[:, ::-1],
    3: lambda scene: scene[::-1, ::-1],
    4: lambda scene: scene[::-1],
    5: lambda scene: scene.swapaxes(0, 1),
    6: lambda scene: np.rot90(scene),
    7: lambda scene: scene[::-1, ::-1].swapaxes(0, 1),
    8: lambda scene: np.rot90(scene, -1),
}


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp"])
def test_photos_come_out_upright(decode, orientation, name):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = Image.fromarray(STORED[orientation](np.asarray(COLOUR)))
    assert_looks_like(decode(stored, name, exif=exif), COLOUR)


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize("exif", [b"Exif\0\0II*\0\xff\xff\0\0", b"Exif\0\0nonsense"])
def test_damaged_exif_does_not_cost_the_photo(decode, exif):
    assert_looks_like(decode(COLOUR, "a.jpg", exif=exif), COLOUR)


def test_what_programs_leave_behind_is_neither_class_nor_sample(tmp_path):
    write_class_folders(tmp_path, ["cat", "dog"], per_class=2)
    write_class_folders(tmp_path, [".ipynb_checkpoints", "__MACOSX", "cat/.ipynb_checkpoints"], 1)
    for name in ".DS_Store", "cat/.DS_Store", "cat/._a.jpg", "dog/Thumbs.db", "README.txt":
        (tmp_path / name).write_bytes(b"\0\5\x16\7")
    images = cl.data.image_folder(tmp_path)
    assert images.classes == ["cat", "dog"]
    assert images.targets.tolist() == labels_shown(images) == [0, 0, 1, 1]


def first_half(format):
    file = io.BytesIO()
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    Image.fromarray(noise).save(file, format)
    return file.getvalue()[: file.tell() // 2]


BAD_FILES = {
    "cut.jpg": first_half("JPEG"),
    "cut.png": first_half("PNG"),
    "cut.tif": first_half("TIFF"),
    "cut.webp": first_half("WEBP"),
    "empty.jpg": b"",
    "page.jpg": b"<html>Not found</html>",
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_truncated_or_empty_file_is_named_with_the_remedy(decode, name):
    with pytest.raises(cl.InputError, match=f"things/{name} cannot be read.*skip_bad"):
        decode(BAD_FILES[name], name)


def test_skip_bad_counts_what_it_skips_and_takes_back_a_mended_file(tmp_path, caplog):
    write_class_folders(tmp_path, ["cat", "dog"], per_class=2)
    for name, data in BAD_FILES.items():
        (tmp_path / "cat" / name).write_bytes(data)
    images = cl.data.image_folder(tmp_path, skip_bad=True)
    assert images.targets.tolist() == labels_shown(images) == [0, 0, 1, 1]
    assert f"Skipped {len(BAD_FILES)} unreadable files" in caplog.text
    COLOUR.save(tmp_path / "cat" / "cut.jpg")
    assert len(cl.data.image_folder(tmp_path, skip_bad=True)) == 5


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9_500, 60_000])
def test_an_image_over_the_pixel_limit_is_refused_from_its_header(decode, side):
    data = png(side, side, 8, 2, [bytes(3 * side)])  # decoding would fail on the second row
    with pytest.raises(cl.InputError, match=r"huge\.png .* pixels.* limit"):
        decode(data, "huge.png")
