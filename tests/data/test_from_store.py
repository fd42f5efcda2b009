import json
import re
import shutil

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

import cltoolkit as cl
from cltoolkit.data.formats.folders import from_files
from tests.data.shard_files import CLASSES, bytes_below, jpegs, mixed_files, write_folders
from tests.loading.samples import assert_same, epoch, folder_of, in_order, noise

CROP = {"transform": v2.RandomResizedCrop(32), "workers": 0}


@pytest.fixture
def store(tmp_path, cache):
    """The folder of a store whose source files are gone."""
    epoch(cl.data.image_folder(write_folders(tmp_path / "photos", jpegs(6))), **CROP)
    shutil.rmtree(tmp_path / "photos")
    return next(cache.glob("stores/*"))


@pytest.mark.parametrize("backend", ["packed", "torch"])
def test_a_store_is_the_same_data_as_the_files_that_are_gone(tmp_path, cache, backend):
    files = cl.data.image_folder(write_folders(tmp_path / "photos", mixed_files()))
    expected, fingerprint = epoch(files, **CROP), files.fingerprint()
    shutil.rmtree(tmp_path / "photos")
    stored = cl.data.from_store(shutil.move(next(cache.glob("stores/*")), tmp_path / "moved"))
    assert (stored.classes, stored.fingerprint()) == (CLASSES, fingerprint)
    assert_same(epoch(stored, backend=backend, **CROP), expected)
    assert bytes_below(cache / "stores") == 0


def test_a_run_that_began_on_the_files_ends_the_same_from_the_store(tmp_path, cache):
    class Stopping(cl.strategies.Naive):
        def begin_experience(self, context):
            if (tmp_path / "stop").exists() and context.experience.index == 1:
                raise TimeoutError

    def train(images, output):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 32 * 32, 3))
        benchmark = cl.benchmarks.class_incremental(images, images, 3, transform=CROP["transform"])
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        options = {"batch_size": 2, "output": output, "checkpoint": {"min_seconds": 0}}
        cl.Trainer(model, optimizer, Stopping(), **options).fit(benchmark)
        return model.state_dict()

    files = cl.data.image_folder(write_folders(tmp_path / "photos", jpegs(6)))
    expected = train(files, tmp_path / "unbroken")
    (tmp_path / "stop").touch()
    with pytest.raises(TimeoutError):
        train(files, tmp_path / "run")
    (tmp_path / "stop").unlink()
    assert list((tmp_path / "run" / "checkpoints").iterdir())
    shutil.rmtree(tmp_path / "photos")
    found = train(cl.data.from_store(next(cache.glob("stores/*"))), tmp_path / "run")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_store_that_was_labelled_in_two_ways_asks_which(tmp_path, cache):
    folder_of(tmp_path, noise(2))
    for labels in [0, 1], [5, 4]:
        in_order(from_files(tmp_path, ["things/0000.png", "things/0001.png"], np.array(labels)))
    with pytest.raises(cl.InputError, match="different labels") as refusal:
        cl.data.from_store(next(cache.glob("stores/*")))
    views = [next(cache.rglob(name)) for name in re.findall(r"view_\w+\.json", str(refusal.value))]
    assert [cl.data.from_store(view).targets.tolist() for view in views] == [[5, 4], [0, 1]]


def test_a_store_opens_after_its_replaced_segments_were_deleted(tmp_path, cache):
    in_order(folder_of(tmp_path, noise(2)))
    (replaced,) = cache.rglob("*.pack")
    expected = in_order(folder_of(tmp_path, noise(2, seed=1)))
    replaced.unlink()
    assert torch.equal(in_order(cl.data.from_store(replaced.parent)), expected)


def test_a_folder_with_two_datasets_lists_them(tmp_path, cache):
    folder_of(tmp_path, noise(2))
    for number in 0, 1:
        in_order(from_files(tmp_path, [f"things/000{number}.png"], np.array([number])))
    (folder,) = cache.glob("stores/*")
    with pytest.raises(cl.InputError, match=r"several datasets.*view_.*from things/0000\.png"):
        cl.data.from_store(folder)
    assert {cl.data.from_store(view).targets.item() for view in folder.glob("*.json")} == {0, 1}


def test_a_store_is_staged(tmp_path, store):
    images = cl.data.from_store(store)
    expected = epoch(images, **CROP)
    with cl.make_loader(images, 8, stage_dir=tmp_path / "local", **CROP) as loader:
        segment = next(store.glob("*.pack"))
        segment.write_bytes(bytes(segment.stat().st_size))
        assert_same(list(loader), expected)


@pytest.mark.parametrize("suffix", [".pack", ".table", ".json"])
def test_damage_to_any_part_is_named_and_nothing_is_deleted(tmp_path, store, suffix):
    path = next(store.glob(f"*{suffix}"))
    data = bytearray(path.read_bytes())
    data[data.index(b"dog") if suffix == ".json" else 20] ^= 1
    path.write_bytes(data)
    with pytest.raises(cl.InputError, match=f"{path.name} is damaged.*Restore it"):
        cl.data.from_store(store, check=True)
    with pytest.raises(cl.InputError, match=f"{path.name} is damaged.*Restore it"):
        epoch(cl.data.from_store(store), stage_dir=tmp_path / "local", **CROP)
    assert path.exists()


def test_a_loader_that_wants_smaller_images_than_the_store_has_is_refused(store):
    with pytest.raises(cl.InputError, match="is read as it was packed"):
        epoch(cl.data.from_store(store), max_side=16, **CROP)


def test_what_is_no_store_with_labels_is_refused(tmp_path, cache, store):
    (released := tmp_path / "v1-0123").mkdir()
    (newer := tmp_path / "view_0.json").write_text(json.dumps({"format": 3}))
    in_order([(image, 0) for image in noise(2)], backend="packed", cache_dir=tmp_path / "other")
    for path, message in [
        (tmp_path / "absent", "absent cannot be read.*cltoolkit pack"),
        (cache, "is not a store"),
        (cache / "stores", f"Give one of them: {store}"),
        (released, "format 1.*cltoolkit pack"),
        (newer, "Upgrade cltoolkit"),
        (next(tmp_path.glob("other/stores/*")), "labels of its own"),
    ]:
        with pytest.raises(cl.InputError, match=message):
            cl.data.from_store(path)
