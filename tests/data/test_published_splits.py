import numpy as np
import pytest

from cltoolkit import InputError
from cltoolkit.data import image_folder
from cltoolkit.data.published import folder_splits, list_splits
from tests.data.layouts import labels_shown, write_class_folders, write_file_lists, write_image


@pytest.mark.parametrize(
    "names", [("train", "val"), ("Train", "TEST"), ("train", "valid"), ("Training", "Validation")]
)
def test_split_folders_match_their_classes_by_name(tmp_path, names):
    write_class_folders(tmp_path / names[0], per_class=2)
    write_class_folders(tmp_path / names[1], {"eel": 2}, per_class=2)
    train, test = folder_splits(tmp_path)
    assert len(train) == 6
    assert test.targets.tolist() == labels_shown(test) == [2, 2]
    assert test.classes == ["cat", "dog", "eel"]


def test_test_is_preferred_to_val_unless_it_has_no_labels(tmp_path, caplog):
    write_class_folders(tmp_path / "train", per_class=1)
    write_class_folders(tmp_path / "val", per_class=2)
    write_image(tmp_path / "test/unknown/0.png", 0)
    assert len(folder_splits(tmp_path)[1]) == 6
    assert "val is the test set" in caplog.text
    (tmp_path / "test/unknown").rename(tmp_path / "test/cat")
    assert len(folder_splits(tmp_path)[1]) == 1


def test_a_test_class_that_training_lacks_is_named(tmp_path):
    write_class_folders(tmp_path / "train", per_class=1)
    write_class_folders(tmp_path / "test", ["cat", "fox"], per_class=1)
    with pytest.raises(InputError, match="'fox'"):
        folder_splits(tmp_path)


@pytest.mark.parametrize("below", ["", "train"])
def test_one_folder_is_split_per_class_by_the_seed(tmp_path, below):
    write_class_folders(tmp_path / below, per_class=10)
    train, test = folder_splits(tmp_path, test_fraction=0.3)
    assert np.bincount(test.targets).tolist() == [3, 3, 3]
    assert sorted([*train.rows, *test.rows]) == list(range(30))
    assert test.targets.tolist() == labels_shown(test)
    assert np.array_equal(folder_splits(tmp_path, test_fraction=0.3)[1].ids, test.ids)
    assert not np.array_equal(folder_splits(tmp_path, test_fraction=0.3, seed=1)[1].ids, test.ids)


@pytest.mark.parametrize("fraction", [0.01, 0.99])
def test_every_class_is_trained_on_and_is_tested_if_it_can_be(tmp_path, fraction, caplog):
    write_class_folders(tmp_path, ["bus"], per_class=1)
    with pytest.raises(InputError, match="none is left to test"):
        folder_splits(tmp_path)
    write_class_folders(tmp_path, ["car", "train"], per_class=2)
    train, test = folder_splits(tmp_path, test_fraction=fraction)
    assert train.classes == ["bus", "car", "train"]
    assert (train.targets.tolist(), test.targets.tolist()) == ([0, 1, 2], [1, 2])
    assert "no test: bus" in caplog.text


@pytest.mark.parametrize(
    ("folders", "tested"),
    [
        (["images"], 3),
        (["birds/images"], 3),
        (["birds/train", "birds/test"], 15),
        (["train/images", "val/images"], 15),
    ],
)
def test_classes_that_lie_further_down_are_found(tmp_path, folders, tested):
    for folder in folders:
        write_class_folders(tmp_path / folder)
    (tmp_path / "attributes").mkdir()
    train, test = folder_splits(tmp_path)
    assert train.classes == test.classes == ["cat", "dog", "eel"]
    assert test.targets.tolist() == labels_shown(test) and len(test) == tested


@pytest.mark.parametrize("folders", [["images"], ["images", "segmentations"]])
def test_folders_that_may_only_hold_the_classes_are_refused_unless_they_are_meant(
    tmp_path, folders
):
    for folder in folders:
        write_class_folders(tmp_path / folder, per_class=1)
    with pytest.raises(InputError, match=f"give {tmp_path / 'images'} as the root"):
        image_folder(tmp_path)
    assert image_folder(tmp_path, nested=True).classes == folders


def test_splits_under_unknown_names_are_not_taken_for_classes(tmp_path):
    write_class_folders(tmp_path / "train", per_class=1)
    write_class_folders(tmp_path / "holdout", per_class=1)
    with pytest.raises(InputError, match=r"holdout .* Rename it to test"):
        folder_splits(tmp_path)


@pytest.mark.parametrize("fraction", [0, 1, 20, float("nan")])
def test_a_test_fraction_lies_between_0_and_1(tmp_path, fraction):
    with pytest.raises(InputError, match="between 0 and 1"):
        folder_splits(tmp_path, test_fraction=fraction)


def test_two_lists_match_their_classes_by_name_and_keep_numbers(tmp_path):
    lists = write_file_lists(tmp_path) / "train.csv", tmp_path / "test.csv"
    lists[1].write_text("images/eel/005.png,eel\n")
    train, test = list_splits(*lists)
    assert (len(train), test.targets.tolist(), test.classes) == (15, [2], ["cat", "dog", "eel"])
    lists[1].write_text("images/eel/005.png,7\n")
    with pytest.raises(InputError, match=r"train\.csv .* names, and .*test\.csv with numbers"):
        list_splits(*lists)
    lists[0].write_text("images/cat/000.png,3\n")
    assert [images.targets.tolist() for images in list_splits(*lists)] == [[3], [7]]
