"""`from_rows` and `from_tensors`."""

import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

import cltoolkit as cl
from cltoolkit.data.formats import hugging_face
from tests.data.shard_files import CLASSES, bytes_below, encoded, jpegs, mixed_files, write_folders
from tests.loading.samples import as_floats, column, epoch, in_order, noise, photo

FIT = v2.Resize((32, 32))


def hugging_face_rows(samples):
    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=CLASSES)}
    columns = {
        "image": [{"bytes": data, "path": None} for _, data, _ in samples],
        "label": [label for _, _, label in samples],
    }
    return datasets.Dataset.from_dict(columns, datasets.Features(features))


def test_dict_rows_give_their_x_and_y():
    rows = [{"id": str(n), "pixels": Image.fromarray(x), "y": n} for n, x in enumerate(noise(4))]
    batches = epoch(cl.data.from_rows(rows, "pixels", "y"), 2, shuffle=False, workers=1)
    torch.testing.assert_close(column(batches), as_floats(noise(4)))
    assert column(batches, "y").tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("make", [list, datasets.Dataset.from_list])
def test_a_list_of_keys_gives_a_dict_of_inputs(make):
    rows = make([{"ids": [n, 5, 6], "mask": [1, 1, 0], "text": "", "label": n} for n in range(2)])
    (batch,) = epoch(cl.data.from_rows(rows, ["ids", "mask"]), 2, shuffle=False, workers=0)
    found = {key: value.tolist() for key, value in batch.x.items()}
    assert found == {"ids": [[0, 5, 6], [1, 5, 6]], "mask": [[1, 1, 0]] * 2}
    assert batch.y.tolist() == [0, 1]


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_hugging_face_images_give_the_batches_of_class_folders(tmp_path, backend):
    folders = cl.data.image_folder(write_folders(tmp_path, mixed_files()))
    images = cl.data.from_rows(hugging_face_rows(mixed_files()))
    assert (images.classes, images.targets.tolist()) == (CLASSES, folders.targets.tolist())
    options = {"transform": v2.RandomResizedCrop(32), "backend": backend}
    assert torch.equal(in_order(images, **options), in_order(folders, **options))


def test_hugging_face_images_stay_encoded_on_the_fast_backend(cache):
    samples = jpegs(6, side=100)
    with cl.make_loader(cl.data.from_rows(hugging_face_rows(samples)), 2, transform=FIT) as loader:
        assert loader.backend == "packed"
    assert bytes_below(cache) < 1.2 * sum(len(data) for _, data, _ in samples)


def test_labels_come_from_their_column_and_follow_a_selection():
    rows = hugging_face_rows([("jpg", b"no image", label) for label in (0, 1, 2)])
    assert cl.data.from_rows(rows.select([2, 0])).targets.tolist() == [2, 0]


def test_a_dataset_on_disk_is_not_read_at_a_warm_start_nor_served_stale(tmp_path, monkeypatch):
    def served(samples):
        hugging_face_rows(samples).save_to_disk(tmp_path / "rows")
        return in_order(cl.data.from_rows(datasets.load_from_disk(tmp_path / "rows")))

    pixels = noise(80)
    for seed in 1, 2:
        pixels[1] = noise(1, seed=seed)[0]  # a row that the identity does not look at
        samples = [("bmp", encoded(Image.fromarray(x), "BMP"), 0) for x in pixels]
        torch.testing.assert_close(served(samples), as_floats(pixels))
    read, rows = hugging_face.ImageColumn.read_image, set()
    monkeypatch.setattr(
        hugging_face.ImageColumn, "read_image", lambda own, row: rows.add(row) or read(own, row)
    )
    images = cl.data.from_rows(datasets.load_from_disk(tmp_path / "rows"))
    torch.testing.assert_close(in_order(images), as_floats(pixels))
    assert len(rows) == 32  # which tell whether it is grey


def test_a_column_of_paths_follows_its_files(tmp_path):
    rows = datasets.Dataset.from_dict({"image": [str(tmp_path / "a.png")], "label": ["ox"]})
    for seed in 0, 1:
        Image.fromarray(noise(1, seed=seed)[0]).save(tmp_path / "a.png")
        images = cl.data.from_rows(rows.cast_column("image", datasets.Image()))
        torch.testing.assert_close(in_order(images), as_floats(noise(1, seed=seed)))
    assert images.classes == ["ox"]


def test_a_hugging_face_transform_is_applied():
    def brighten(batch):
        return {"image": [torch.ones(2) for _ in batch["image"]], "label": batch["label"]}

    images = cl.data.from_rows(hugging_face_rows(jpegs(3)).with_transform(brighten))
    assert in_order(images).tolist() == [[1, 1]] * 3


def test_grey_images_have_one_channel_and_a_colour_one_among_them_is_named():
    samples = [("png", encoded(photo(8, 8, "L"), "PNG"), 0)] * 80
    assert in_order(cl.data.from_rows(hugging_face_rows(samples))).shape[1] == 1
    samples[1] = "png", encoded(photo(8, 8), "PNG"), 0
    with pytest.raises(cl.InputError, match=r"Row 1 .* is in colour.*grey=False"):
        in_order(cl.data.from_rows(hugging_face_rows(samples)))
    assert in_order(cl.data.from_rows(hugging_face_rows(samples), grey=False)).shape[1] == 3


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [{"img": 0, "label": 0}], "Row 0 has no 'image'. It has img, label.*x="),
        (lambda: [(0, 0)], "Row 0 is a tuple.*pass it as it is"),
        (lambda: hugging_face_rows(jpegs(1)).rename_column("label", "fine"), "no 'label'.*y="),
        (lambda: hugging_face_rows([("jpg", b"x", -1)]), "Row 0 .* no label"),
        (lambda: datasets.DatasetDict(train=hugging_face_rows(jpegs(1))), "train.*one split"),
        (lambda: hugging_face_rows(jpegs(1)).to_iterable_dataset(), "streaming=True"),
    ],
)
def test_rows_that_cannot_be_read_are_refused_at_once(make, message):
    with pytest.raises(cl.InputError, match=message):
        cl.data.from_rows(make())


def test_tensors_arrays_and_lists_are_served_as_they_are():
    x = np.arange(12, dtype=np.float32).reshape(4, 3)
    for given in x, torch.tensor(x, requires_grad=True), x.tolist():
        images = cl.data.from_tensors(given, [3, 2, 1, 0])
        assert in_order(images).tolist() == x.tolist()
        assert images.targets.tolist() == [3, 2, 1, 0]
    with pytest.raises(cl.InputError, match=r"x has shape \(4, 3\) and y \(3,\)"):
        cl.data.from_tensors(x, [0, 1, 2])
    with pytest.raises(cl.InputError, match="y cannot be made a tensor"):
        cl.data.from_tensors(x, list("abcd"))


@pytest.mark.parametrize("mark", ["N/A", "nan", " "])
def test_a_mark_for_a_missing_value_is_no_class(mark):
    rows = datasets.Dataset.from_dict({"x": [[0.0], [1.0]], "label": ["cat", mark]})
    with pytest.raises(cl.InputError, match=r"Row 1 of the dataset.* no label"):
        cl.data.from_rows(rows, "x")
