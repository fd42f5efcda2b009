"""Against real FFCV. What all backends promise is in test_loader.py."""

import sys

import numpy as np
import psutil
import pytest
import torch
from numba.core import event
from torchvision.transforms import v2

import cltoolkit as cl
from cltoolkit.data import beton
from cltoolkit.loading import ffcv as ffcv_backend
from tests.loading.samples import (
    as_floats,
    assert_same,
    column,
    epoch,
    in_order,
    noise,
    numbered,
    photo,
    photo_folder,
    shown,
)
from tests.parts import require_ffcv

pytestmark = pytest.mark.xdist_group("ffcv")

CROP = v2.Compose([v2.RandomResizedCrop(32), v2.RandomHorizontalFlip()])


@pytest.fixture
def ffcv():
    require_ffcv()
    return beton.load_ffcv()


def files_in(cache):
    return {path: path.stat().st_mtime_ns for path in cache.rglob("*.beton")}


def test_batches_span_files_and_adding_a_third_rewrites_neither(cache):
    leaves = [numbered(7), numbered(5, start=7), numbered(3, start=12)]
    batches = epoch(cl.data.concat(leaves[:2]), 4, backend="ffcv", shuffle=False)
    assert [shown(batch) for batch in batches] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]
    two = files_in(cache)
    (batch,) = epoch(cl.data.concat(leaves), 15, backend="ffcv")
    assert sorted(shown(batch)) == list(range(15))
    assert len(two) == 2 and two.items() < files_in(cache).items()


def test_50_leaves_compile_nothing_that_two_did_not_and_hold_no_file_open():
    leaves = [numbered(3, start=3 * number) for number in range(50)]
    epoch(leaves[:2], backend="ffcv")
    pipeline, open_files = ffcv_backend._pipeline(), psutil.Process().num_fds()
    with event.install_recorder("numba:compile") as compiled:
        for number in 2, 10, 49:
            groups = [leaves[number], cl.data.concat(leaves[:number])]
            options = {"epoch_group": 1, "transform": v2.RandomCrop(3 + number % 3, 1)}
            loader = cl.make_loader(groups, 5 + number, backend="ffcv", **options)
            assert_same(list(loader), epoch(groups, 5 + number, **options))
    assert not compiled.buffer and ffcv_backend._pipeline() is pipeline
    assert psutil.Process().num_fds() <= open_files + 2


def test_ffcv_decodes_the_jpegs_and_reads_the_files_that_we_write(ffcv, tmp_path, cache):
    images = photo_folder(tmp_path, 1)
    ours = in_order(images, backend="ffcv")
    (path,) = files_in(cache)
    assert ffcv.reader.Reader(str(path)).num_samples == 1
    data, pixels = (
        np.fromfile(next(tmp_path.rglob("*.jpg")), np.uint8),
        np.empty((170, 190, 3), "u1"),
    )
    ffcv.libffcv.imdecode(data, pixels, 170, 190, 170, 190)
    torch.testing.assert_close(ours, as_floats([pixels]))


def test_an_image_larger_than_ffcvs_page_is_written(tmp_path):
    pixels = noise(2, 900, 900)
    images = cl.data.from_arrays(pixels, [0, 1])
    torch.testing.assert_close(in_order(images, backend="ffcv"), as_floats(pixels))


def test_ffcv_leaves_torchs_thread_count_alone():
    before = torch.get_num_threads()
    epoch(numbered(3), backend="ffcv", workers=before + 1)
    assert torch.get_num_threads() == before


@pytest.mark.parametrize("length", [0, 30, 2**21 + 50])
def test_a_cut_off_store_is_written_again(cache, length):
    expected = epoch(numbered(5), backend="ffcv")
    (path,) = files_in(cache)
    path.write_bytes(path.read_bytes()[:length])
    assert_same(epoch(numbered(5), backend="ffcv"), expected)


def overwrite(path, find, skip, data):
    with path.open("r+b") as file:
        file.seek(path.read_bytes().index(find) + skip)
        file.write(data)


@pytest.mark.parametrize("skip", [0, 2000], ids=["header", "pixels"])
def test_a_jpeg_that_has_changed_is_an_exception_and_ffcv_goes_on(tmp_path, cache, skip):
    images = photo_folder(tmp_path, 12)
    epoch(images, transform=CROP, backend="ffcv")
    overwrite(*files_in(cache), b"\xff\xd8\xff", skip, b"\1")
    with pytest.raises(cl.InputError, match="stored JPEG has changed"):
        epoch(images, transform=CROP, backend="ffcv")
    assert sorted(shown(*epoch(numbered(3), backend="ffcv"))) == [0, 1, 2]


def test_an_exception_inside_ffcvs_pipeline_reaches_the_caller(ffcv, monkeypatch):
    def failing(*_, **__):
        raise ZeroDivisionError

    iterator, _ = ffcv_backend._pipeline()
    _, outputs = iterator.loader.code
    monkeypatch.setattr(iterator.loader, "code", ([(failing, [])], outputs))
    with pytest.raises(ZeroDivisionError):
        epoch(numbered(30), backend="ffcv")


def test_prefer_ffcv_takes_it_where_it_can_and_says_why_where_not(ffcv, caplog):
    assert cl.make_loader(numbered(3), 2, backend="prefer-ffcv").backend == "ffcv"
    jitter = {"transform": v2.ColorJitter(0.2), "batch_size": 2}
    assert cl.make_loader(numbered(3), backend="prefer-ffcv", **jitter).backend == "torch"
    assert "torch (not FFCV, since ColorJitter is not fused" in caplog.text
    with pytest.raises(cl.InputError, match="ffcv backend cannot be used: ColorJitter"):
        cl.make_loader(numbered(3), backend="ffcv", **jitter)


def test_without_ffcv_loading_works_and_asking_for_it_says_how_to_get_it(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "ffcv", None)
    beton.load_ffcv.cache_clear()
    loader = cl.make_loader(numbered(3), 3, backend="prefer-ffcv", shuffle=False)
    assert (loader.backend, shown(*loader)) == ("packed", [0, 1, 2])
    assert "pip install ffcv" in caplog.text
    with pytest.raises(cl.InputError, match=r"apt-get install.*pip install ffcv"):
        cl.make_loader(numbered(3), 3, backend="ffcv")
    with pytest.raises(cl.InputError, match="pip install ffcv"):
        cl.data.from_beton("train.beton")


PHOTOS = [np.asarray(photo(90 + 9 * n, 120 - 7 * n)) for n in range(5)]


@pytest.fixture(scope="module")
def users_files(tmp_path_factory):
    """Files from FFCV's own writer and image field, by write mode."""
    require_ffcv()
    ffcv, folder = beton.load_ffcv(), tmp_path_factory.mktemp("beton")
    for mode in "raw", "jpg":
        fields = {"label": ffcv.fields.IntField(), "photo": ffcv.fields.RGBImageField(mode)}
        writer = ffcv.DatasetWriter(str(folder / mode), fields, page_size=2**21, num_workers=1)
        writer.from_indexed_dataset([(10 + n, pixels) for n, pixels in enumerate(PHOTOS)])
    return folder


@pytest.mark.parametrize("backend", ["ffcv", "packed", "torch"])
@pytest.mark.parametrize(("mode", "error"), [("raw", 1e-6), ("jpg", 5 / 255)])
def test_users_own_files_are_read_in_place(users_files, cache, backend, mode, error):
    images = cl.data.from_beton(users_files / mode, image="photo")
    options = {"transform": CROP, "workers": 1}
    batches = epoch([images.subset([4, 0]), images], 4, backend=backend, **options)
    twins = [(pixels, 10 + n) for n, pixels in enumerate(PHOTOS)]
    expected = epoch([[twins[4], twins[0]], twins], 4, **options | {"workers": 0})
    assert torch.equal(column(batches, "y"), column(expected, "y"))
    assert (column(batches) - column(expected)).abs().mean() < error
    assert images[1][0].shape == (3, 113, 99) and not list(cache.iterdir())


@pytest.mark.parametrize("backend", ["ffcv", "packed", "torch"])
def test_a_broken_jpeg_in_a_users_file_is_an_exception(users_files, tmp_path, backend):
    (tmp_path / "broken").write_bytes((users_files / "jpg").read_bytes())
    overwrite(tmp_path / "broken", b"\xff\xd8\xff", 0, bytes(200))
    images = cl.data.from_beton(tmp_path / "broken", image="photo")
    with pytest.raises(cl.InputError, match=r"\.beton file again"):
        epoch(images, transform=CROP, backend=backend, workers=0)


def test_a_wrong_field_name_lists_the_files_fields(users_files):
    with pytest.raises(cl.InputError, match=r"no RGBImageField called 'image'.*photo \(RGB"):
        cl.data.from_beton(users_files / "raw")


@pytest.mark.parametrize(
    "spoil",
    [lambda _: b"", lambda _: b"<html>Not found</html>" * 9, lambda d: d[:5000], lambda d: d[:-24]],
    ids=["empty", "a page", "cut early", "cut late"],
)
def test_a_file_that_is_not_a_whole_beton_is_named(users_files, tmp_path, spoil):
    (tmp_path / "train.beton").write_bytes(spoil((users_files / "raw").read_bytes()))
    with pytest.raises(cl.InputError, match=r"train\.beton is not a whole \.beton file"):
        cl.data.from_beton(tmp_path / "train.beton", image="photo")


def test_a_missing_file_is_named(ffcv, tmp_path):
    with pytest.raises(cl.InputError, match=r"absent\.beton cannot be read: No such file"):
        cl.data.from_beton(tmp_path / "absent.beton")
