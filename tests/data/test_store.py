"""The packed store, as `make_loader` builds and reads it."""

import contextlib
import multiprocessing
import os
import shutil
import signal
import struct
from collections import Counter
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from PIL import ExifTags, Image
from torchvision.transforms import v2

import cltoolkit as cl
from cltoolkit.base.keys import key_of
from cltoolkit.data.formats import beton_format
from cltoolkit.data.formats.folders import from_files
from cltoolkit.data.images.records import ImageRecord
from cltoolkit.data.store import packing, reader
from cltoolkit.data.store.segments import PACK, Contents
from cltoolkit.launchers.processes import on_ranks
from tests.data.own_disks import make_read_only, mount_disk, with_own_mounts
from tests.loading.samples import as_floats, column, folder_of, in_order, noise, photo
from tests.parts import require_ffcv

FIXTURES = Path(__file__).parents[1] / "fixtures"
FORK = multiprocessing.get_context("fork")


def segments(folder):
    """Each segment, with what changes if it is written again."""
    return {p.name: (p.stat().st_ino, p.stat().st_mtime_ns) for p in folder.rglob("*.pack")}


def flip(path, place):
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)


def assert_serves(images, pixels, **options):
    torch.testing.assert_close(in_order(images, backend="packed", **options), as_floats(pixels))


@pytest.fixture
def reads(monkeypatch, tmp_path_factory):
    """A function that lists the process of each image read for packing, also in forked ones."""
    log, read = tmp_path_factory.mktemp("log") / "reads", packing.checked
    log.touch()

    def logged(*arguments):
        with log.open("a") as file:
            file.write(f"{os.getpid()}\n")
        return read(*arguments)

    monkeypatch.setattr(packing, "checked", logged)
    return lambda: log.read_text().split()


def test_a_second_run_reads_no_image_and_writes_nothing(tmp_path, cache, reads):
    assert_serves(folder_of(tmp_path, noise(5)), noise(5))
    before = reads(), segments(cache)
    assert_serves(cl.data.image_folder(tmp_path), noise(5))
    assert (reads(), segments(cache)) == before


def test_a_file_changed_in_place_is_never_served_stale(tmp_path):
    pixels, path = noise(5), tmp_path / "things" / "0003.bmp"
    images = folder_of(tmp_path, pixels, ".bmp")
    for seed in 1, 2, 1:
        assert_serves(images, pixels)
        before, pixels[3] = path.stat(), noise(1, seed=seed)[0]
        Image.fromarray(pixels[3]).save(path)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # as cp -p and rsync do
        assert path.stat().st_size == before.st_size
    assert_serves(images, pixels)


def test_new_data_adds_a_file_and_rewrites_none(tmp_path, cache):
    pixels = noise(12)
    assert_serves(folder_of(tmp_path, pixels[5:], start=5), pixels[5:])
    first = segments(cache)
    assert_serves(folder_of(tmp_path, pixels[:5]), pixels)
    both = segments(cache)
    assert len(both) == 2 and first.items() <= both.items()
    (tmp_path / "things" / "0000.png").unlink()
    for view in cache.rglob("view_*.json"):
        view.unlink()
    assert_serves(cl.data.image_folder(tmp_path), pixels[1:])
    assert segments(cache) == both


@pytest.mark.parametrize("transform", [None, v2.RandomPerspective(p=0)], ids=["packed", "torch"])
def test_a_repack_leaves_what_a_running_loader_reads(tmp_path, cache, caplog, transform):
    images = folder_of(tmp_path, noise(4))
    opened = cl.make_loader(images, 4, shuffle=False, transform=transform, workers=0)
    first = segments(cache)
    assert_serves(folder_of(tmp_path, noise(4, seed=1)), noise(4, seed=1))
    assert first.items() < segments(cache).items()
    assert f"no job reads the old ones: {next(iter(first))}" in caplog.text
    torch.testing.assert_close(column(opened), as_floats(noise(4)))


def test_a_file_that_has_gone_is_named_not_served(tmp_path):
    images = folder_of(tmp_path, noise(3))
    in_order(images)
    (tmp_path / "things" / "0001.png").unlink()
    with pytest.raises(cl.InputError, match=r"0001\.png cannot be read.*No such file"):
        in_order(images)


def test_a_users_dataset_is_packed_again_when_any_sample_changes():
    pixels = noise(9)
    dataset = [(image, 0) for image in pixels]
    assert_serves(dataset, pixels)
    pixels[2] = 7
    assert_serves(dataset, pixels)
    dataset[3] = torch.zeros(3), 0
    with pytest.raises(cl.InputError, match="sample 3 of list is no grey or RGB"):
        assert_serves(dataset, pixels)


def test_processes_that_start_together_build_once(tmp_path, cache, reads):
    images, together = folder_of(tmp_path, noise(40)), FORK.Barrier(6)

    def load():
        torch.set_num_threads(1)
        together.wait()
        assert_serves(images, noise(40))

    assert_serves(cl.data.from_arrays(noise(1), 0), noise(1))  # loads the kernels for all
    processes = [FORK.Process(target=load) for _ in range(6)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 6
    assert len(set(reads())) == len(segments(cache)) == 1


def test_a_killed_builder_leaves_no_lock_and_its_whole_segments_are_kept(
    tmp_path, cache, monkeypatch
):
    images, read = folder_of(tmp_path, noise(40)), packing.checked
    monkeypatch.setattr(packing, "SEGMENT_BYTES", noise(10).nbytes)
    monkeypatch.setattr("cltoolkit.base.threads._AHEAD_PER_THREAD", 0)

    def read_or_die(image, *arguments):
        if image.title.endswith("0028.png"):
            os.kill(os.getpid(), signal.SIGKILL)
        return read(image, *arguments)

    def build():
        packing.checked = read_or_die
        in_order(images)

    builder = FORK.Process(target=build)
    builder.start()
    builder.join()
    kept = segments(cache)
    assert (builder.exitcode, len(kept), len(list(cache.rglob("*.partial")))) == (-9, 2, 1)
    assert_serves(images, noise(40))
    assert kept.items() < segments(cache).items() and len(segments(cache)) == 4
    assert not list(cache.rglob("*.partial"))


DAMAGE = {
    "deleted": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-40]),
    "headless": lambda path: path.write_bytes(path.read_bytes()[40:]),
    "only its end": lambda path: path.write_bytes(path.read_bytes()[-40:]),
    "replaced": lambda path: path.write_bytes(b"{}"),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size - (path.suffix == ".pack"))),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("suffix", [".pack", ".table", ".json"])
def test_a_damaged_store_is_mended(tmp_path, cache, suffix, damage):
    images = folder_of(tmp_path, noise(5))
    in_order(images)
    DAMAGE[damage](next(cache.rglob(f"*{suffix}")))
    assert_serves(images, noise(5))


@pytest.mark.parametrize("transform", [None, v2.RandomPerspective()], ids=["packed", "torch"])
def test_a_stored_jpeg_that_has_changed_is_an_error_not_a_crash(tmp_path, cache, transform):
    images = folder_of(tmp_path, [photo(200, 150)], ".jpg")
    in_order(images)
    with next(cache.rglob("*.pack")).open("r+b") as file:
        file.write(bytes(100))
    with pytest.raises(cl.InputError, match=r"stored JPEG has changed.*Delete its store"):
        in_order(images, transform=transform, workers=1)


STORED_PIXELS = (np.arange(3 * 4 * 5 * 3) * 7 % 256).astype(np.uint8).reshape(3, 4, 5, 3)


def test_a_store_of_format_1_goes_on_opening(cache):
    """The fixture is the cache folder that this dataset left in the first release."""
    shutil.copytree(FIXTURES / "store-v1", cache / "stores")
    before = segments(cache)
    assert_serves([(image, 0) for image in STORED_PIXELS], STORED_PIXELS)
    assert segments(cache) == before


@pytest.mark.parametrize("place", [0, 8, 16, 56, 64])
def test_a_damaged_table_of_format_1_is_mended_from_its_segments(cache, place):
    shutil.copytree(FIXTURES / "store-v1", cache / "stores")
    before = segments(cache)
    flip(next(cache.rglob("*.table")), place)
    assert_serves([(image, 0) for image in STORED_PIXELS], STORED_PIXELS)
    assert segments(cache) == before


def test_a_store_of_format_1_gets_labels_and_outlasts_chmod_with_no_packing(tmp_path, cache):
    """Its stamps hold the files' change times, so no fixture can stand in for it."""
    source = folder_of(tmp_path, noise(4)).sources[0]
    key = key_of(str(((str(tmp_path), 3), "auto", None)), ".pack")
    (folder := cache / "stores" / f"v1-{key:016x}").mkdir(parents=True)
    states = {name: (tmp_path / name).stat() for name in map(source.names.name, range(4))}
    keys = [
        (key_of(name), key_of(f"{name}{(one.st_size, one.st_mtime_ns, one.st_ctime_ns)}"))
        for name, one in states.items()
    ]
    contents = Contents(map(ImageRecord.raw, noise(4)), np.array(keys), np.zeros(4, np.int64))
    PACK.write(folder / "0123.pack", contents)
    before = segments(cache)
    assert_serves(cl.data.image_folder(tmp_path), noise(4))
    (tmp_path / "things" / "0001.png").chmod(0o600)
    assert_serves(cl.data.image_folder(tmp_path), noise(4))
    assert segments(cache) == before
    assert_serves(cl.data.from_store(folder), noise(4))


def test_a_store_of_format_2_goes_on_opening():
    """The fixture was packed from PNG files of these pixels, in the folders cat and dog."""
    images = cl.data.from_store(FIXTURES / "store-v2", check=True)
    assert (images.classes, images.targets.tolist()) == (["cat", "dog"], [0, 0, 1])
    assert_serves(images, STORED_PIXELS)


def test_jpeg_files_are_kept_byte_for_byte_unless_small_or_asked(tmp_path):
    for side, kind, is_kept in (200, "auto", True), (64, "auto", False), (64, "jpeg", True):
        root = tmp_path / f"{side}{kind}"
        images = folder_of(root, [photo(side, side)], ".jpg")
        assert_serves(images, [images[0][0].permute(1, 2, 0)], store=kind, cache_dir=root / "c")
        stored = next(root.rglob("*.pack")).read_bytes()
        assert (next(root.rglob("*.jpg")).read_bytes() in stored) == is_kept


def lossless_jpeg(side):
    """Mid-grey, in the lossless JPEG of medical scanners: each pixel is one bit, "no change"."""
    frame = b"\xff\xc3" + struct.pack(">HB2H4B", 11, 8, side, side, 1, 1, 0x11, 0)
    table = b"\xff\xc4\0\x14\0" + b"\1" + bytes(15) + b"\0"
    scan = b"\xff\xda\0\x08\1\1\0\1\0\0" + bytes(side * side // 8)
    return b"\xff\xd8" + frame + table + scan + b"\xff\xd9"


@pytest.mark.parametrize(
    "backend", ["packed", pytest.param("ffcv", marks=pytest.mark.xdist_group("ffcv"))]
)
@pytest.mark.parametrize("grey", [False, True])
def test_unusual_large_files_come_out_of_the_store_as_they_decode(tmp_path, grey, backend):
    image, turned = photo(240, 240), Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    folder_of(tmp_path, [image, image.convert("L"), image.convert("CMYK")], ".jpg")
    folder_of(tmp_path, [image], ".jpg", start=3, exif=turned)
    folder_of(tmp_path, [image.convert("RGBA"), image.convert("P")], start=4)
    plain = (tmp_path / "things" / "0000.jpg").read_bytes()
    (tmp_path / "things" / "stray.jpg").write_bytes(plain.replace(b"\xff\xda", b"\0\0\xff\xda"))
    (tmp_path / "things" / "trailer.jpg").write_bytes(plain + b"a video follows")
    (tmp_path / "things" / "lossless.jpg").write_bytes(lossless_jpeg(240))
    images = cl.data.image_folder(tmp_path, grey=grey)
    expected = torch.stack([x for x, _ in images]) / 255
    errors = (in_order(images, backend=backend) - expected).abs().mean((1, 2, 3))
    assert errors.max() < (2 / 255 if backend == "ffcv" else 1e-6)


@pytest.mark.parametrize(
    "options", [{"store": "jpeg"}, {"store": "raw"}, {"backend": "torch"}], ids=str
)
def test_max_side_shrinks_large_images_only(tmp_path, options):
    large = folder_of(tmp_path / "large", [photo(400, 300)], ".jpg", quality=95)
    assert in_order(large, **options).shape == (1, 3, 300, 400)
    expected = as_floats([photo(400, 300).resize((200, 150), Image.Resampling.BILINEAR)])
    assert (in_order(large, max_side=200, **options) - expected).abs().mean() < 3 / 255
    small = in_order(folder_of(tmp_path / "small", noise(1)), max_side=200, **options)
    torch.testing.assert_close(small, as_floats(noise(1)))


def test_a_store_is_staged_once_and_read_from_there(tmp_path, cache):
    images, stage = folder_of(tmp_path / "data", noise(5)), tmp_path / "local"
    assert_serves(images, noise(5), stage_dir=stage)
    staged = segments(stage)
    assert staged.keys() == segments(cache).keys()
    with next(cache.rglob("*.pack")).open("r+b") as file:
        file.write(bytes(100))
    assert_serves(images, noise(5), stage_dir=stage)
    assert segments(stage) == staged


def test_a_staged_store_is_mended_and_follows_its_source(tmp_path):
    data, stage = tmp_path / "data", tmp_path / "local"
    in_order(images := folder_of(data, noise(5)), stage_dir=stage)
    DAMAGE["cut"](next(stage.rglob("*.pack")))
    assert_serves(images, noise(5), stage_dir=stage)
    assert_serves(folder_of(data, noise(5, seed=1)), noise(5, seed=1), stage_dir=stage)


@pytest.mark.parametrize("setting", ["cache_dir", "stage_dir"])
def test_a_folder_that_cannot_be_made_names_its_setting(tmp_path, setting):
    (tmp_path / "file").touch()
    with pytest.raises(cl.InputError, match=f"Not a directory.*loader.{setting}"):
        in_order(folder_of(tmp_path, noise(1)), **{setting: tmp_path / "file"})


@pytest.mark.parametrize("setting", ["cache_dir", "stage_dir"])
def test_a_store_that_will_not_fit_is_refused_before_it_is_written(tmp_path, setting):
    images, disk = folder_of(tmp_path / "data", noise(1, 1000, 1000), ".bmp"), tmp_path / "disk"
    disk.mkdir()

    def test():
        mount_disk(disk, 1)
        with pytest.raises(cl.InputError, match=f"needs about 3 MB.*1 MB free.*loader.{setting}"):
            in_order(images, **{setting: disk})

    with_own_mounts(test)


@pytest.mark.parametrize("beton", [False, True], ids=["pack", "beton"])
def test_a_disk_that_fills_up_gives_one_error_and_keeps_no_half_file(tmp_path, beton):
    if beton:
        require_ffcv()
        beton_format.load_ffcv()
    # The estimate looks at every second file, so it misses the large one.
    folder_of(tmp_path / "data", noise(20))
    images = folder_of(tmp_path / "data", noise(1, 700, 700), start=1)
    (disk := tmp_path / "disk").mkdir()

    def test():
        mount_disk(disk, 1)
        with pytest.raises(cl.InputError, match=r"No space left.*loader\.cache_dir"):
            cl.make_loader(images, 1, backend="ffcv" if beton else "packed", cache_dir=disk)
        assert [path.name for path in disk.glob("stores/**/*") if path.is_file()] == ["lock"]

    with_own_mounts(test)


def test_a_read_only_cache_serves_its_stores_and_says_when_it_lacks_one(tmp_path, cache):
    def test():
        mount_disk(cache, 1)
        in_order(images := folder_of(tmp_path, noise(3)))
        make_read_only(cache)
        assert_serves(images, noise(3))
        with pytest.raises(cl.InputError, match=r"Read-only file system.*loader\.cache_dir"):
            in_order(folder_of(tmp_path, noise(1), start=3))

    with_own_mounts(test)


@pytest.mark.parametrize(
    "name", ["a b [1]*?", "données 写真", "$HOME'\"\n%s", os.fsdecode(b"caf\xe9")]
)
def test_odd_characters_in_paths_work(tmp_path, name):
    folder_of(tmp_path / name, noise(2), f" {name}.png")
    places = {"cache_dir": tmp_path / f"cache {name}", "stage_dir": tmp_path / f"stage {name}"}
    assert_serves(cl.data.image_folder(tmp_path / name), noise(2), **places)


def test_a_store_too_large_for_the_job_is_read_ahead_and_holds_no_file_open(tmp_path, monkeypatch):
    pixels = noise(30, 100, 100)
    images, asked, read_ahead = folder_of(tmp_path, pixels, ".bmp"), [], reader.read_ahead
    monkeypatch.setattr(reader, "read_ahead", lambda *spans: asked.append(read_ahead(*spans)))
    monkeypatch.setattr(packing, "SEGMENT_BYTES", 1)
    assert_serves(images, pixels)
    assert not asked
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1")
    before = psutil.Process().num_fds()
    loader = cl.make_loader(images, 8, shuffle=False, workers=0)
    torch.testing.assert_close(column(loader), as_floats(pixels))
    assert asked and psutil.Process().num_fds() <= before


def test_builders_whose_locks_do_not_see_each_other_both_succeed(tmp_path, cache, monkeypatch):
    """As on two nodes with Lustre's localflock."""
    images, both_writing = folder_of(tmp_path, noise(40)), FORK.Barrier(2)
    add_segment = packing.add_segment

    def unlocked(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        return contextlib.nullcontext()

    def add_together(*arguments):
        both_writing.wait(60)
        return add_segment(*arguments)

    def load():
        torch.set_num_threads(1)
        assert_serves(images, noise(40))

    assert_serves(cl.data.from_arrays(noise(1), 0), noise(1))  # loads the kernels for both
    monkeypatch.setattr(packing.files, "locked", unlocked)
    monkeypatch.setattr(packing, "add_segment", add_together)
    processes = [FORK.Process(target=load) for _ in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0]
    assert sorted(path.suffix for path in cache.glob("stores/*/*")) == [".json", ".pack", ".table"]


TOUCHES = {
    "chmod": lambda path: path.chmod(0o664),
    "chown": lambda path: os.chown(path, os.getuid(), os.getgid()),
    "link": lambda path: os.link(path, path.with_suffix(".link")),
    "touch": lambda path: path.touch(),
}


@pytest.mark.parametrize("touch", TOUCHES)
@pytest.mark.parametrize("kind", ["raw", "jpeg"])
def test_files_whose_bytes_are_unchanged_are_not_packed_again(tmp_path, cache, reads, touch, kind):
    pixels = noise(6)
    assert_serves(folder_of(tmp_path, pixels[:5]), pixels[:5], store=kind)
    before = segments(cache)
    for path in tmp_path.glob("things/*"):
        TOUCHES[touch](path)
    assert_serves(cl.data.image_folder(tmp_path), pixels[:5], store=kind)
    assert segments(cache) == before
    read_so_far = len(reads())
    assert_serves(folder_of(tmp_path, pixels[5:], start=5), pixels, store=kind)
    assert len(reads()) - read_so_far == 2  # the new file, for the estimate and for the segment


def test_a_file_that_a_list_names_twice_is_served_twice(tmp_path):
    folder_of(tmp_path, noise(2))
    names = ["things/0001.png", "things/0000.png", "things/0001.png"]
    assert_serves(from_files(tmp_path, names, np.arange(3)), noise(2)[[1, 0, 1]])


def stats_of_a_run(root, skip_bad):
    """How often this process looks at each image, in all that a run asks before its first batch."""
    seen, stat = Counter(), os.stat

    def counted(path, **options):
        seen[os.path.basename(path)] += str(path).endswith(".png")
        return stat(path, **options)

    with mock.patch("os.stat", counted):
        images = cl.data.image_folder(root, skip_bad=skip_bad)
        images.fingerprint()
        next(iter(cl.make_loader(images, 2, workers=0)))
    return +seen


@pytest.mark.parametrize("skip_bad", [False, True])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_warm_start_looks_at_each_file_once(tmp_path, skip_bad, ranks):
    folder_of(tmp_path, noise(4))
    if skip_bad:
        (tmp_path / "things" / "0001.png").write_bytes(b"no image")
    run = partial(stats_of_a_run, tmp_path, skip_bad)
    run()
    seen = run() if ranks == 1 else sum(on_ranks(2, run), Counter())
    assert seen == {f"000{number}.png": 1 for number in range(4)}


def test_skipping_a_bad_file_gives_the_same_data_as_removing_it(tmp_path):
    folder_of(tmp_path, noise(4))
    (tmp_path / "things" / "0001.png").write_bytes(b"no image")
    skipping = cl.data.image_folder(tmp_path, skip_bad=True).fingerprint()
    (tmp_path / "things" / "0001.png").unlink()
    assert cl.data.image_folder(tmp_path).fingerprint() == skipping


def test_what_a_purge_has_left_is_refused_until_the_fuller_view_is_deleted(tmp_path, cache):
    in_order(folder_of(tmp_path, noise(5)))
    (full,) = cache.rglob("*.json")
    for name in "0001.png", "0003.png":
        (tmp_path / "things" / name).unlink()
    for _ in range(2):
        with pytest.raises(cl.InputError, match=rf"2 files have vanished.*0001\.png.*{full.name}"):
            in_order(cl.data.image_folder(tmp_path))
    assert_serves(cl.data.from_store(full.parent), noise(5))
    full.unlink()
    assert len(in_order(cl.data.image_folder(tmp_path))) == 3


def test_a_shorter_list_of_the_same_files_is_no_purge(tmp_path, caplog):
    in_order(folder_of(tmp_path, noise(3)))
    in_order(from_files(tmp_path, ["things/0001.png"], np.zeros(1, int)))
    assert "vanished" not in caplog.text


def test_damaged_pixels_are_found_and_packed_again_when_first_staged(tmp_path, cache, caplog):
    in_order(images := folder_of(tmp_path / "data", noise(5)))
    flip(segment := next(cache.rglob("*.pack")), 10)
    assert_serves(images, noise(5), stage_dir=tmp_path / "local")
    assert f"{segment} is damaged" in caplog.text
    assert_serves(images, noise(5))


def test_damaged_pixels_are_found_on_request_and_then_packed_again(tmp_path, cache):
    images, packer = folder_of(tmp_path, noise(5)), packing.Packer(cache / "stores")
    assert packing.check(packer.open(images.sources[0])) == []
    flip(segment := next(cache.rglob("*.pack")), 10)
    assert packing.check(packer.open(images.sources[0])) == [segment]
    assert_serves(images, noise(5))


def test_a_damaged_index_does_not_reach_a_new_view(tmp_path, cache):
    pixels = noise(6)
    in_order(folder_of(tmp_path, pixels[:5]))
    flip(next(cache.rglob("*.pack")), -24 - 72 + 2 * 8)  # the last sample's height
    assert_serves(folder_of(tmp_path, pixels[5:], start=5), pixels)


def test_files_are_staged_for_the_torch_backend_too(tmp_path, cache):
    images, stage = folder_of(tmp_path / "data", noise(5)), tmp_path / "local"
    options = {"backend": "torch", "stage_dir": stage, "shuffle": False, "workers": 0}
    with cl.make_loader(images, 5, **options) as loader:
        column(loader)
        shutil.rmtree(tmp_path / "data")
        shutil.rmtree(cache / "stores")
        torch.testing.assert_close(column(loader), as_floats(noise(5)))


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_what_cannot_be_staged_is_named(tmp_path, caplog, backend):
    np.save(tmp_path / "x.npy", noise(4))
    options = {"stage_dir": tmp_path / "local", "backend": backend}
    in_order(cl.data.from_arrays(np.load(tmp_path / "x.npy"), 0), **options)
    assert "cannot stage" not in caplog.text
    in_order(cl.data.from_arrays(np.load(tmp_path / "x.npy", mmap_mode="r")[1:], 0), **options)
    assert "cannot stage a memory-mapped array" in caplog.text
    in_order([(image, 0) for image in noise(2)], **options)
    assert "cannot stage a dataset that reads its samples by itself" in caplog.text
