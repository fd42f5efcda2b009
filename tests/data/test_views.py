"""Flat views of arrays and of users' datasets."""

import gc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ChainDataset, ConcatDataset, Subset, TensorDataset
from torchvision import datasets
from torchvision import transforms as v1
from torchvision.transforms import v2

import cltoolkit as cl
from cltoolkit.augment.transforms import steps_of, without_augmentation
from cltoolkit.data.class_names import match_classes
from tests.data import layouts
from tests.data.layouts import write_class_folders
from tests.loading.samples import in_order, noise, numbered


class Counted:
    """Sample `row` has the label `row % 3`, whatever the attributes claim."""

    def __init__(self, **attributes):
        self.reads = 0
        vars(self).update(attributes)

    def __len__(self):
        return 30

    def __getitem__(self, row):
        self.reads += 1
        return torch.ones(2), row % 3


@given(st.data())
def test_any_nest_of_subsets_and_concatenations_keeps_samples_labels_and_ids(data):
    leaves = [numbered(7), numbered(5, start=7)]
    ids = np.concatenate([leaf.ids for leaf in leaves])
    images, expected = cl.data.concat(leaves), list(range(12))
    for _ in range(4):
        picks = data.draw(st.lists(st.integers(-len(expected), len(expected) - 1), max_size=9))
        subset = data.draw(st.sampled_from([Subset, cl.data.Images.subset]))(images, picks)
        images = cl.data.concat([ConcatDataset([leaves[1], subset])])
        expected = [*range(7, 12), *(expected[pick] for pick in picks)]
    assert images.targets.tolist() == [int(x.max()) for x, _ in images] == expected
    assert images.ids.tolist() == ids[expected].tolist()
    assert len(set(ids)) == 12 and len(images.sources) == 2


def test_subsets_take_slices_masks_and_tensors():
    images = numbered(6)
    for index in slice(1, None, 2), images.targets % 2 == 1, torch.tensor([1, 3, 5]):
        assert images.subset(index).targets.tolist() == [1, 3, 5]


def test_ids_come_from_the_data_not_from_the_process():
    assert np.array_equal(numbered(4).ids, numbered(4).ids)
    assert not set(numbered(4).ids) & set(numbered(4, start=1).ids)


def test_the_fingerprint_follows_pixels_order_and_labels():
    images = numbered(4)
    others = images.subset([1, 0, 2, 3]), images.relabel(0), images.relabel(task=1), numbered(4, 1)
    assert len({one.fingerprint() for one in (images, numbered(4), *others)}) == 5


def test_a_compact_view_lets_go_of_unused_sources():
    kept, dropped = numbered(2), numbered(3)
    source, view = weakref.ref(dropped.sources[0]), cl.data.concat([dropped, kept]).subset([4])
    view, dropped = view.compact(), None
    gc.collect()
    assert source() is None and view[0][1] == 1


def test_arrays_may_be_tensors_strided_or_read_only_maps(tmp_path):
    pixels = noise(4)
    np.save(tmp_path / "x.npy", pixels)
    strided = np.ascontiguousarray(pixels.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1)
    expected = in_order(cl.data.from_arrays(pixels, range(4)))
    for x in torch.from_numpy(pixels), strided, np.load(tmp_path / "x.npy", mmap_mode="r"):
        images = cl.data.from_arrays(x, torch.arange(4.0)[:, None])
        assert torch.equal(in_order(images), expected)
        assert images.classes == ["0", "1", "2", "3"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: cl.data.from_arrays(noise(2) / 255, [0, 1]), "uint8 pixels, not float64"),
        (lambda: cl.data.from_arrays(noise(2).swapaxes(1, 3), [0, 1]), "channels last"),
        (lambda: cl.data.from_arrays([*noise(1), *noise(1, 5)], [0, 1]), "differ in shape"),
        (lambda: cl.data.from_arrays(noise(2), [0]), r"shape \(1,\) for 2 samples"),
        (lambda: cl.data.from_arrays(noise(2), ["cat", "dog"]), "whole numbers"),
        (lambda: cl.data.from_arrays(noise(2), [0, -1]), "whole numbers"),
        (lambda: cl.data.from_arrays(noise(2), [0, 0.5]), "whole numbers"),
        (lambda: cl.data.from_arrays(noise(2), [1, 2], ["a", "b"]), "label 2.*2 names"),
        (lambda: numbered(3).subset([0, 3]), "Position 3 is outside"),
        (lambda: numbered(3).subset([-3, 3]), "Position 3 is outside"),
        (lambda: numbered(3).subset([True]), "mask of length 3"),
        (lambda: numbered(3).subset([0.5]), "list of positions"),
        (lambda: cl.data.concat([]), "at least one"),
        (lambda: cl.data.concat([ChainDataset([])]), "IterableDataset"),
        (lambda: cl.data.concat([[{"x": 1}]]).targets, r"keys \['x'\].*cl\.data\.from_rows"),
        (lambda: cl.data.concat([[torch.ones(2)]]).targets, r"Tensor that is not \(x, y\)"),
        (lambda: cl.data.concat([[(1, 0.5)]]).targets, "has the label 0.5"),
        (lambda: cl.data.concat([[(1, "cat")]]).targets, "has the label 'cat'"),
        (lambda: cl.data.concat([[(1, None)]]).targets, "has the label None"),
        (lambda: cl.data.concat([[(1, 0, "a")]]).targets, "has the task 'a'"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(cl.InputError, match=message):
        make()


def test_listed_labels_spare_a_pass_over_the_dataset():
    dataset = Counted(targets=[0, 1, 2] * 10, classes=["a", "b", "c"])
    images = cl.data.concat([dataset])
    assert (images.targets.tolist(), images.classes) == (dataset.targets, ["a", "b", "c"])
    assert not images.tasks.any() and dataset.reads <= 3


@pytest.mark.parametrize("listed", [None, [1] * 30, [0, 1], list("abc") * 10])
def test_labels_that_the_samples_do_not_bear_out_are_read_once(listed):
    dataset = Counted(targets=listed)
    halves = cl.data.concat([Subset(dataset, range(15)), Subset(dataset, range(15, 30))])
    assert halves.targets.tolist() == [0, 1, 2] * 10
    assert dataset.reads <= 36


def test_task_labels_are_a_samples_third_value():
    tensors = torch.zeros(4, 2), torch.tensor([0, 1, 0, 1]), torch.tensor([0, 0, 2, 2])
    for dataset in TensorDataset(*tensors), list(zip(*tensors, strict=True)):
        assert [part.tasks.tolist() for part in cl.data.concat([dataset]).by_task()] == [
            [0, 0],
            [2, 2],
        ]


def test_a_stock_image_folder_is_packed_unless_it_has_a_transform_of_its_own(tmp_path):
    plain = datasets.ImageFolder(write_class_folders(tmp_path))
    own = datasets.ImageFolder(tmp_path, v1.ToTensor())
    assert [cl.make_loader(one, 4).backend for one in (plain, own)] == ["packed", "torch"]
    torch.testing.assert_close(in_order(plain), in_order(own))
    assert cl.data.concat([plain]).classes == plain.classes


def test_classes_are_matched_by_name():
    images = cl.data.from_arrays(noise(2), [0, 1], ["dog", "eel"])
    assert match_classes(images, ["cat", "dog", "eel"], "val").targets.tolist() == [1, 2]
    with pytest.raises(cl.InputError, match="'eel' is in val but not"):
        match_classes(images, ["cat", "dog"], "val")


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([v1.RandomHorizontalFlip(), v2.RandAugment()], []),
        ([v1.RandomCrop(6, 2), v1.ColorJitter(1), v1.ToTensor()], ["CenterCrop", "ToTensor"]),
        ([v2.RandomResizedCrop(4), v2.ToImage()], ["Resize", "CenterCrop", "ToImage"]),
        ([v1.ToTensor(), v1.Lambda(torch.flatten)], ["ToTensor", "Lambda"]),
    ],
)
def test_the_transform_for_test_images_is_derived_where_that_is_plain(steps, expected):
    derived = without_augmentation(v1.Compose(steps), numbered(2))
    assert [type(step).__name__ for step in steps_of(derived)] == expected


@pytest.mark.parametrize("draw", [np.random.random, np.random.default_rng(0).random])
def test_a_users_random_step_is_never_taken_for_test_images(draw):
    with pytest.raises(cl.InputError, match="Pass eval_transform"):
        without_augmentation(v1.Compose([v1.ToTensor(), lambda x: x + draw()]), numbered(2))


def test_bad_files_are_skipped_where_the_cache_cannot_be_written(tmp_path, caplog):
    root = layouts.write_class_folders(tmp_path / "photos")
    (root / "cat/000.png").write_bytes(b"")
    (tmp_path / "file").touch()
    assert len(cl.data.image_folder(root, skip_bad=True, cache_dir=tmp_path / "file")) == 14
    assert "checked again at each start" in caplog.text


def test_what_holds_a_dataset_is_told_from_one():
    with pytest.raises(cl.InputError, match=r"Pass its `\.dataset`"):
        cl.data.concat([torch.utils.data.DataLoader([(0, 0)])])
