"""Files at the edges of what Pillow reads. The ordinary ones are in test_image_files.py."""

import io

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageFile

import cltoolkit as cl
from tests.loading.samples import as_floats, folder_of, in_order, photo


def exif_with(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif.tobytes()


BAD_EXIF = {
    "garbage": b"Exif\0\0" + np.random.default_rng(0).bytes(300),
    "garbage after its header": b"Exif\0\0MM\0*\0\0\0\x08" + np.random.default_rng(0).bytes(300),
    "header alone": b"Exif\0\0II*\0",
    "cut off": exif_with(6)[:20],
    "orientation 0": exif_with(0),
    "orientation 99": exif_with(99),
    "orientation as text": exif_with(6).replace(b"\x01\x12\0\x03", b"\x01\x12\0\x02"),
}


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp"])
@pytest.mark.parametrize("name", BAD_EXIF)
def test_bad_exif_leaves_a_stored_photo_as_it_is(tmp_path, name, suffix):
    images = folder_of(tmp_path / "bad", [photo(60, 40)], suffix, exif=BAD_EXIF[name])
    plain = folder_of(tmp_path / "plain", [photo(60, 40)], suffix)
    assert torch.equal(in_order(images, store="jpeg"), in_order(plain, store="raw"))


def test_a_tiff_of_floats_from_0_to_1_has_1_for_white(tmp_path):
    grey = np.asarray(photo(30, 20, "L"))
    images = folder_of(tmp_path, [(grey / 255).astype("f4")], ".tif")
    assert np.abs(images[0][0].numpy().astype(int) - grey).max() <= 1


@pytest.mark.parametrize(("dtype", "white"), [("i4", 255), ("i4", 65535), ("f4", 255)])
def test_other_32_bit_tiffs_are_refused_since_each_would_get_its_own_scale(tmp_path, dtype, white):
    images = folder_of(tmp_path, [np.array([[0, white]], dtype)], ".tif")
    with pytest.raises(cl.InputError, match="nothing says which is white"):
        images[0]


def test_gaps_in_a_float_tiff_are_black_and_do_not_darken_the_rest(tmp_path):
    images = folder_of(tmp_path, [np.array([[np.nan, 0.2, 1, np.inf]], np.float32)], ".tif")
    assert images[0][0][0].tolist() == [[0, 51, 255, 255]]


def test_lab_read_as_grey_is_the_grey_of_its_colours(tmp_path):
    folder_of(tmp_path, [photo(30, 20).convert("LAB")], ".tif")
    expected = as_floats([np.asarray(photo(30, 20, "L"))[..., None]])
    assert (in_order(cl.data.image_folder(tmp_path, grey=True)) - expected).abs().max() < 4 / 255


@pytest.mark.parametrize("name", ["IMG_0001.HEIC", "scan.heif", "renamed.jpg"])
def test_a_heif_photo_is_told_how_to_become_readable(tmp_path, name):
    (tmp_path / "things").mkdir()
    (tmp_path / "things" / name).write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(99))
    with pytest.raises(cl.InputError, match=f"{name} .*does not decode HEIF.*convert it to JPEG"):
        in_order(cl.data.image_folder(tmp_path))


@pytest.mark.parametrize("progressive", [False, True])
def test_cut_jpegs_load_as_pillow_has_them_if_it_is_told_to(tmp_path, monkeypatch, progressive):
    """Given to the kernels, some of these would end the process."""
    photo(200, 200).save(whole := io.BytesIO(), "JPEG", progressive=progressive)
    data = whole.getvalue()
    ends = [len(data) // 2, len(data) - 2]
    if progressive:  # within the last scan's table, and within its header
        ends += [data.rindex(b"\xff\xc4") + 8, data.rindex(b"\xff\xda") + 5]
    (tmp_path / "things").mkdir()
    for number, end in enumerate(ends):
        (tmp_path / "things" / f"{number}.jpg").write_bytes(data[:end])
    with pytest.raises(cl.InputError, match=r"0\.jpg cannot be read.*truncated"):
        in_order(cl.data.image_folder(tmp_path))
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    expected = as_floats([Image.open(io.BytesIO(data[:end])) for end in ends])
    torch.testing.assert_close(in_order(cl.data.image_folder(tmp_path)), expected)
