"""What tar shards and Parquet files have in common."""

import os
import pickle
import re
import shutil
from functools import partial

import pytest
import torch
from torchvision.transforms import v2

import cltoolkit as cl
from cltoolkit.data.formats import shard_index
from cltoolkit.launchers.processes import on_ranks
from tests.data.own_disks import make_read_only, mount_disk, with_own_mounts
from tests.data.shard_files import (
    bytes_below,
    jpegs,
    mixed_files,
    write_folders,
    write_parquet,
    write_tar,
)
from tests.loading.samples import column, epoch, in_order

FORMATS = {
    "tar": (".tar", write_tar, cl.data.from_tar),
    "parquet": (".parquet", write_parquet, cl.data.from_parquet),
    "tar.gz": (".tar.gz", write_tar, cl.data.from_tar),
    "snappy": (".parquet", partial(write_parquet, compression="snappy"), cl.data.from_parquet),
}
IN_PLACE = ["tar", "parquet"]
AUGMENT = v2.Compose([v2.RandomResizedCrop(32), v2.RandomHorizontalFlip()])
FIT = v2.Resize((32, 32))


def shards_of(root, kind, samples):
    """Write two shards, and return a function that opens them."""
    suffix, write, read = FORMATS[kind]
    half = len(samples) // 2
    write(root / f"part-00{suffix}", samples[:half])
    write(root / f"part-01{suffix}", samples[half:])
    return partial(read, root / f"part-*{suffix}")


def replayed(images, **options):
    groups = [images.subset(slice(8)), images.subset(slice(8, None))]
    batches = epoch(groups, 4, **{"transform": AUGMENT, "seed": 3, "workers": 0} | options)
    return [column(batches, name) for name in ("x", "y", "group", "index")]


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.fixture
def decoded(monkeypatch):
    """The images that indexing has decoded."""
    titles, read = [], shard_index.checked

    def logged(data, title, *arguments):
        titles.append(title)
        return read(data, title, *arguments)

    monkeypatch.setattr(shard_index, "checked", logged)
    return titles


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(
    "options",
    [
        {"backend": "packed"},
        {"backend": "torch"},
        {"backend": "packed", "max_side": 100},
        {"backend": "torch", "max_side": 100},
        {"backend": "packed", "store": "raw"},
        {"transform": v2.Compose([AUGMENT, v2.RandomPerspective()]), "workers": 1},
        pytest.param({"backend": "ffcv", "store": "jpeg"}, marks=pytest.mark.xdist_group("ffcv")),
    ],
    ids=lambda options: "-".join(str(value)[:7] for value in options.values()),
)
def test_shards_give_the_batches_of_class_folders(tmp_path, kind, options):
    folders = cl.data.image_folder(write_folders(tmp_path / "folders", mixed_files()))
    shards = shards_of(tmp_path, kind, mixed_files())()
    assert_equal(replayed(shards, **options), replayed(folders, **options))


@pytest.mark.parametrize("kind", IN_PLACE)
def test_grey_shards_give_what_grey_folders_do(tmp_path, kind):
    folders = cl.data.image_folder(write_folders(tmp_path / "folders", mixed_files()), grey=True)
    shards = shards_of(tmp_path, kind, mixed_files())(grey=True)
    assert_equal(replayed(shards), replayed(folders))
    assert_equal([x for x, _ in shards], [x for x, _ in folders])


def test_two_ranks_that_index_together_get_the_batches_of_one(tmp_path):
    root = write_folders(tmp_path / "folders", mixed_files())
    readers = [shards_of(tmp_path / kind, kind, mixed_files()) for kind in FORMATS]
    readers.append(partial(cl.data.image_folder, root))
    expected = replayed(cl.data.image_folder(root))
    first, second = on_ranks(2, lambda: [replayed(read()) for read in readers])
    for columns in zip(first, second, strict=True):
        x, y, group, index = (torch.cat(parts) for parts in zip(*columns, strict=True))
        assert_equal(rows_of(x, y, group, index), rows_of(*expected))


def rows_of(x, y, group, index):
    """The samples, whichever rank had each."""
    table = torch.cat([torch.stack([group, index, y], 1), x.flatten(1)], 1)
    return torch.tensor(sorted(table.tolist()))


@pytest.mark.parametrize("kind", FORMATS)
def test_only_compressed_shards_are_copied_and_that_is_said(tmp_path, cache, caplog, kind):
    in_order(shards_of(tmp_path, kind, jpegs(6, side=300))(), transform=FIT)
    size = sum(len(data) for _, data, _ in jpegs(6, side=300))
    copies = 0 if kind in IN_PLACE else 1
    assert bytes_below(cache) / size == pytest.approx(copies, abs=0.05)
    assert ("copied once" in caplog.text) == bool(copies)


@pytest.mark.parametrize("kind", FORMATS)
def test_an_index_is_built_once_and_outlasts_chmod_and_links(tmp_path, decoded, kind):
    read = shards_of(tmp_path, kind, jpegs(4))
    first = read().fingerprint()
    assert (read().fingerprint(), len(decoded)) == (first, 4)
    for shard in list(tmp_path.iterdir()):
        shard.chmod(0o664)
        os.link(shard, tmp_path / f"link-{shard.name}")
    assert (read().fingerprint(), len(decoded)) == (first, 4)


def test_a_warm_start_reads_no_shard(tmp_path, monkeypatch):
    read = shards_of(tmp_path, "tar", jpegs(4))
    expected = in_order(read(), transform=FIT)
    monkeypatch.setattr("cltoolkit.base.files.checksum_of", None)
    monkeypatch.setattr("tarfile.open", None)
    assert_equal(in_order(read(), transform=FIT), expected)


def test_a_shard_rewritten_with_its_size_and_time_is_never_served_stale(tmp_path):
    samples = jpegs(3)
    before = write_tar(shard := tmp_path / "a.tar", samples).stat()
    first = cl.data.from_tar(shard).fingerprint()
    write_tar(shard, samples[::-1])
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert shard.stat().st_size == before.st_size
    images = cl.data.from_tar(shard)
    assert images.targets.tolist() == [2, 1, 0] and images.fingerprint() != first


def test_shards_that_were_moved_or_pickled_are_the_same_data(tmp_path):
    images = shards_of(tmp_path / "here", "tar", jpegs(4))()
    moved = cl.data.from_tar(shutil.copytree(tmp_path / "here", tmp_path / "there"))
    pickled, expected = pickle.dumps(images), in_order(images, transform=FIT)
    assert moved.fingerprint() == images.fingerprint()
    del images
    assert_equal(in_order(pickle.loads(pickled), transform=FIT), expected)


@pytest.mark.parametrize("suffix", [".json", ".table", ".copy"])
def test_a_damaged_index_is_built_again(tmp_path, cache, suffix):
    read = shards_of(tmp_path, "tar.gz", jpegs(4))
    expected = in_order(read(), transform=FIT)
    path = next(cache.glob(f"indexes/*/*/*{suffix}"))
    path.write_bytes(bytes(path.stat().st_size - (suffix == ".copy")))
    assert_equal(in_order(read(), transform=FIT), expected)


def test_a_folder_a_glob_a_range_and_a_list_name_the_same_shards(tmp_path, monkeypatch):
    root = tmp_path / "a [b] {c}"
    expected = shards_of(tmp_path / "plain", "tar", jpegs(4))().fingerprint()
    shutil.copytree(tmp_path / "plain", root)
    monkeypatch.chdir(root)
    for paths in root, "*.tar", "part-{00..01}.tar", [root / "part-00.tar", "part-01.tar"]:
        assert cl.data.from_tar(paths).fingerprint() == expected


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ("part-{00..02}.tar", r"part-02\.tar.*Check the path"),
        ("other-*.tar", r"no \.tar file at .*other-\*"),
        ("part-{0..99999999}.tar", "from 1 to 1,000,000 shards"),
        ("pipe:cat a.tar", "is a command"),
        ("part-{00,01.tar", "Mend its braces"),
        ([], "list of shards is empty"),
    ],
)
def test_shards_that_are_not_there_are_named(tmp_path, monkeypatch, paths, message):
    shards_of(tmp_path, "tar", jpegs(4))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(cl.InputError, match=message):
        cl.data.from_tar(paths)


def test_the_shards_that_a_purge_has_left_are_refused_until_the_user_says_so(tmp_path):
    (read := shards_of(tmp_path, "tar", jpegs(4)))()
    (tmp_path / "part-00.tar").unlink()
    for _ in range(2):
        with pytest.raises(cl.InputError, match=r"1 shards have vanished.*part-00\.tar") as refusal:
            read()
    os.unlink(re.search(r"delete (.*)\.", str(refusal.value))[1])
    assert len(read()) == 2


@pytest.mark.parametrize(("kind", "where"), [("tar", r"member 0001\.jpg"), ("parquet", "row 1")])
def test_an_unreadable_image_is_named_or_skipped(tmp_path, caplog, kind, where):
    samples = jpegs(6)
    samples[4] = "jpg", samples[4][1][:-200], 2
    read = shards_of(tmp_path, kind, samples)
    assert read(skip_bad=True).targets.tolist() == [0, 0, 1, 1, 2]
    assert re.search(f"Skipped 1 unreadable.*part-01.*{where}", caplog.text)
    with pytest.raises(cl.InputError, match=f"part-01.*{where}, cannot be read.*skip_bad"):
        read()


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("backend", ["packed", "torch"])
def test_shards_are_staged_and_read_from_there(tmp_path, cache, kind, backend):
    images = shards_of(tmp_path / "data", kind, jpegs(4))()
    expected = in_order(images, transform=FIT)
    options = {"backend": backend, "stage_dir": tmp_path / "local", "workers": 0}
    with cl.make_loader(images, 4, transform=FIT, shuffle=False, **options) as loader:
        column(loader)
        for path in images.sources[0].store.paths:
            path.write_bytes(bytes(path.stat().st_size))
        assert_equal(column(loader), expected)


def test_a_shard_that_has_rotted_is_named_when_it_is_staged(tmp_path):
    images = cl.data.from_tar(shard := write_tar(tmp_path / "a.tar", jpegs(3)))
    with shard.open("r+b") as file:
        file.write(b"x")
    with pytest.raises(cl.InputError, match=r"a\.tar is damaged.*Restore it"):
        in_order(images, stage_dir=tmp_path / "local")
    assert bytes_below(tmp_path / "local") == 0


def test_shards_open_with_a_cache_that_cannot_be_written(tmp_path, cache, caplog):
    indexed = shards_of(tmp_path / "indexed", "tar.gz", jpegs(4))
    plain = shards_of(tmp_path / "plain", "tar", jpegs(4))
    compressed = shards_of(tmp_path / "compressed", "tar.gz", jpegs(4))

    def test():
        mount_disk(cache, 1)
        indexed()
        make_read_only(cache)
        assert len(indexed()) == 4 and "cannot be written" not in caplog.text
        assert len(plain()) == 4 and "read whole at each start" in caplog.text
        with pytest.raises(cl.InputError, match=r"part-00.*cannot be copied.*cache_dir"):
            compressed()

    with_own_mounts(test)


def test_a_copy_that_fills_the_disk_leaves_nothing_behind(tmp_path, cache):
    shard = write_tar(tmp_path / "a.tar.gz", [("bmp", bytes(2**21), 0)])

    def test():
        mount_disk(cache, 1)
        with pytest.raises(cl.InputError, match=r"a\.tar\.gz.*No space left.*cache_dir"):
            cl.data.from_tar(shard)
        assert bytes_below(cache / "indexes") == 0

    with_own_mounts(test)
