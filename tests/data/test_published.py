import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from cltoolkit import InputError
from cltoolkit.data import published
from tests import parts
from tests.data import layouts
from tests.data.layouts import labels_shown, wnid

REPOSITORY = Path(__file__).parents[2]
SAMPLE = Path(published.__file__).with_name("sample")
DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def assert_labels_fit_pixels(splits, sizes):
    assert tuple(map(len, splits)) == sizes
    for images in splits:
        assert images.targets.tolist() == labels_shown(images)


def cut(path):
    path.write_bytes(path.read_bytes()[:-5])


def empty(path):
    path.write_bytes(b"")


@pytest.mark.parametrize("below", ["", "FashionMNIST/raw", "raw"])
@pytest.mark.parametrize(("gzipped", "mark"), [(True, "-"), (False, "-"), (False, ".")])
def test_idx_files_are_found_under_their_usual_names(tmp_path, below, gzipped, mark):
    layouts.write_idx(tmp_path / below, gzipped=gzipped, mark=mark)
    train, test = published.fashion_mnist(tmp_path)
    assert_labels_fit_pixels((train, test), (40, 20))
    assert train[0][0].shape == (1, 28, 28)
    assert test.classes[9] == "Ankle boot"


def test_an_idx_file_that_a_browser_unpacked_but_did_not_rename_is_read(tmp_path):
    for path in list(layouts.write_idx(tmp_path, gzipped=False).iterdir()):
        path.rename(f"{path}.gz")
    assert_labels_fit_pixels(published.mnist(tmp_path), (40, 20))


@pytest.mark.parametrize("gzipped", [True, False])
@pytest.mark.parametrize("damage", [cut, empty, Path.unlink])
def test_a_missing_or_cut_off_idx_file_is_named(tmp_path, gzipped, damage):
    damage(next(layouts.write_idx(tmp_path, gzipped=gzipped).glob("t10k-images*")))
    with pytest.raises(InputError, match="t10k-images-idx3-ubyte"):
        published.mnist(tmp_path)


@pytest.mark.parametrize(
    ("labels", "message"), [([1] * 39, "40 images, but .* 39 labels"), ([46] * 40, "the label 46")]
)
def test_idx_labels_of_another_dataset_are_refused(tmp_path, labels, message):
    layouts.write_idx(tmp_path)
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(layouts.idx_bytes(np.array(labels)))
    with pytest.raises(InputError, match=message):
        published.mnist(tmp_path)


def test_fashion_mnist_is_not_taken_for_mnist():
    with pytest.raises(InputError, match="holds FashionMNIST, not MNIST"):
        published.mnist(SAMPLE)


def test_the_sample_is_balanced_small_and_credited():
    train, test = published.fashion_mnist_sample()
    assert np.bincount(train.targets).tolist() == [500] * 10
    assert np.bincount(test.targets).tolist() == [100] * 10
    assert sum(path.stat().st_size for path in SAMPLE.iterdir()) < 4_000_000
    assert "Zalando" in (SAMPLE / "LICENSE.txt").read_text()


@pytest.mark.long
def test_the_script_cuts_the_packaged_sample_from_the_real_data(tmp_path):
    parts.require(DEBIAN_FASHION_MNIST.is_dir(), "apt-get install dataset-fashion-mnist")
    subprocess.run(
        [sys.executable, "scripts/cut_sample.py", DEBIAN_FASHION_MNIST, "--out", tmp_path],
        cwd=REPOSITORY,
        env=os.environ | {"PYTHONPATH": str(REPOSITORY)},
        check=True,
    )
    pairs = zip(published.fashion_mnist(tmp_path), published.fashion_mnist_sample(), strict=True)
    assert all(new.fingerprint() == packaged.fingerprint() for new, packaged in pairs)


@pytest.mark.parametrize("classes", [10, 100])
@pytest.mark.parametrize("form", ["parent", "folder", "archive"])
def test_cifar_is_read_from_its_folder_or_its_archive(tmp_path, classes, form):
    layouts.write_cifar(tmp_path, classes, archive=form == "archive")
    root = tmp_path / layouts.CIFAR_FOLDERS[classes] if form == "folder" else tmp_path
    train, test = getattr(published, f"cifar{classes}")(root)
    assert_labels_fit_pixels((train, test), (5 * classes, classes))
    assert np.array_equal(test[7][0].permute(1, 2, 0), layouts.pixels(7, 5, 32))
    assert train.classes == [f"class {label}" for label in range(classes)]


@pytest.mark.parametrize("damage", [cut, empty, Path.unlink])
def test_a_missing_or_cut_off_cifar_file_is_named(tmp_path, damage):
    damage(layouts.write_cifar(tmp_path) / "cifar-10-batches-py" / "data_batch_3")
    with pytest.raises(InputError, match="data_batch_3"):
        published.cifar10(tmp_path)


@pytest.mark.parametrize("damage", [cut, empty])
def test_a_cut_off_cifar_archive_is_named(tmp_path, damage):
    damage(layouts.write_cifar(tmp_path, archive=True) / "cifar-10-python.tar.gz")
    with pytest.raises(InputError, match=r"cifar-10-python\.tar\.gz is cut off"):
        published.cifar10(tmp_path)


def test_a_cifar_file_cannot_run_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    folder = layouts.write_cifar(tmp_path) / "cifar-10-batches-py"
    (folder / "test_batch").write_bytes(pickle.dumps(MakesFolder()))
    with pytest.raises(InputError, match=r"test_batch .* asks to run \w+\.mkdir"):
        published.cifar10(tmp_path)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("below", ["", "tiny-imagenet-200"])
def test_tiny_imagenet_takes_test_labels_from_the_annotations(tmp_path, below):
    train, test = published.tiny_imagenet(layouts.write_tiny_imagenet(tmp_path) / below)
    assert_labels_fit_pixels((train, test), (12, 8))
    assert train.classes == test.classes == [wnid(label) for label in range(4)]


@pytest.mark.parametrize("below", ["val", "val/images"])
def test_tiny_imagenet_may_have_been_sorted_into_class_folders(tmp_path, below):
    folder = layouts.write_tiny_imagenet(tmp_path) / "tiny-imagenet-200"
    for line in (folder / "val/val_annotations.txt").read_text().splitlines():
        name, label, *_ = line.split()
        os.renames(folder / "val/images" / name, folder / below / label / name)
    assert_labels_fit_pixels(published.tiny_imagenet(tmp_path), (12, 8))


@pytest.mark.parametrize("lost", [f"train/{wnid(2)}", "val/val_annotations.txt", "val/images"])
def test_a_lost_part_of_tiny_imagenet_is_named(tmp_path, lost):
    (layouts.write_tiny_imagenet(tmp_path) / "tiny-imagenet-200" / lost).rename(tmp_path / "away")
    with pytest.raises(InputError, match=lost):
        published.tiny_imagenet(tmp_path)


@pytest.mark.parametrize("labels", ["folders", "kaggle", "devkit", "devkit.tar"])
def test_imagenet_takes_the_first_sorted_classes_in_every_layout(tmp_path, labels):
    train, test = published.imagenet(layouts.write_imagenet(tmp_path, labels=labels), classes=3)
    assert_labels_fit_pixels((train, test), (9, 6))
    assert train.classes == test.classes == [wnid(label) for label in range(3)]


def test_a_missing_validation_image_is_named_or_skipped(tmp_path):
    root = layouts.write_imagenet(tmp_path, labels="kaggle") / "ILSVRC/Data/CLS-LOC"
    (root / "val/ILSVRC2012_val_00000002.JPEG").unlink()
    with pytest.raises(InputError, match=r"val_00000002\.JPEG is missing"):
        published.imagenet(root, 4)
    assert_labels_fit_pixels(published.imagenet(root, 4, skip_bad=True), (12, 7))


def test_a_half_unpacked_or_half_sorted_imagenet_is_refused(tmp_path):
    layouts.write_imagenet(tmp_path)
    with pytest.raises(InputError, match="4 class folders, and 1000 are needed"):
        published.imagenet(tmp_path)
    layouts.write_image(tmp_path / "val/ILSVRC2012_val_00000009.JPEG", 0)
    with pytest.raises(InputError, match="1 images outside them"):
        published.imagenet(tmp_path, 4)


def test_flat_validation_images_say_what_their_labels_need(tmp_path, monkeypatch):
    devkit = layouts.write_imagenet(tmp_path, labels="devkit") / "ILSVRC2012_devkit_t12"
    empty(devkit / "data/meta.mat")
    with pytest.raises(InputError, match="devkit_t12 is incomplete"):
        published.imagenet(tmp_path, 4)
    monkeypatch.setitem(sys.modules, "scipy.io.matlab", None)
    with pytest.raises(InputError, match="pip install scipy"):
        published.imagenet(tmp_path, 4)
    shutil.rmtree(devkit)
    with pytest.raises(InputError, match=r"no labels\. Put LOC_val_solution\.csv or"):
        published.imagenet(tmp_path, 4)


@pytest.mark.parametrize(
    ("scenario", "count"), [("ni", 8), ("nicv2-79", 79), ("nicv2-196", 196), ("nicv2-391", 391)]
)
def test_core50_gives_its_batches_in_order_and_one_test_set(tmp_path, scenario, count):
    layouts.write_core50(tmp_path, scenario, run=3, frames=1)
    builders, test = published.core50(tmp_path, scenario, run=3)
    assert len(builders) == count
    assert_labels_fit_pixels((builders[0](), test), (10, 10))
    if scenario != "ni":
        assert [build().targets[0] for build in builders] == [n % 10 for n in range(count)]


def test_core50_names_follow_the_objects_where_nc_renumbers_them(tmp_path):
    builders, test = published.core50(layouts.write_core50(tmp_path) / "core50_128x128", "nc")
    batch = pickle.loads(pickle.dumps(builders[1]))()
    assert np.unique(batch.targets).tolist() == [10, 11, 12, 13, 14]
    assert batch.classes == test.classes
    assert test.classes[:2] == ["plug_adapter1", "mobile_phone1"]
    assert (batch.classes[batch[0][1]], labels_shown(batch)[0]) == ("plug_adapter2", 1)


def test_core50_reads_a_list_when_asked_but_misses_one_at_once(tmp_path):
    last = layouts.write_core50(tmp_path, "ni") / "batches_filelists/NI_inc/run0"
    last /= "train_batch_07_filelist.txt"
    empty(last)
    builders, _ = published.core50(tmp_path, "ni")
    with pytest.raises(InputError, match="lists no images"):
        builders[7]()
    last.unlink()
    with pytest.raises(InputError, match=r"train_batch_07_filelist\.txt is missing"):
        published.core50(tmp_path, "ni")


@pytest.mark.parametrize(
    ("scenario", "run", "message"),
    [
        ("nicv2_79", 0, "Did you mean nicv2-79"),
        ("nc", 10, "runs 0 to 9"),
        ("nicv2-79", 0, r"Unpack batches_filelists_NICv2\.zip"),
    ],
)
def test_core50_says_what_it_lacks(tmp_path, scenario, run, message):
    (tmp_path / "core50_128x128").mkdir()
    with pytest.raises(InputError, match=message):
        published.core50(tmp_path, scenario, run)


@pytest.mark.parametrize(
    "name", ["mnist", "cifar100", "imagenet", "tiny_imagenet", "folder_splits"]
)
@pytest.mark.parametrize("below", ["", "typo"])
def test_an_empty_or_missing_root_is_named(tmp_path, name, below):
    with pytest.raises(InputError, match=str(tmp_path / below)):
        getattr(published, name)(tmp_path / below)
