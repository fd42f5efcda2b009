"""Formats of a user's own, and `check_dataset`."""

import io
import os
from dataclasses import dataclass
from itertools import count

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

import cltoolkit as cl
from cltoolkit.data.source import SPOT_ROWS
from tests import toys
from tests.loading.samples import assert_same, column, epoch, noise
from tests.loading.test_torch_backend import Made


class Pngs(cl.data.Packable):
    """It has one file open and seeks in it, so two threads would read each other's images."""

    def __init__(self, path, pixels, labels):
        self.spans, self.path, self.labels, self.reads = [], path, labels, 0
        with path.open("wb") as file:
            for image in pixels:
                Image.fromarray(image).save(png := io.BytesIO(), "PNG")
                self.spans.append((file.tell(), file.write(png.getvalue())))
        self.file = io.BytesIO(path.read_bytes())

    def __len__(self):
        return len(self.spans)

    def read_image(self, row):
        self.reads += 1
        self.file.seek(self.spans[row][0])
        return self.file.read(self.spans[row][1])

    def fingerprint(self):
        return cl.data.file_digest(self.path)


class Table(cl.data.Gatherable):
    def __init__(self, x, y=None, labels=None):
        self.x, self.y, self.labels = x, y, labels

    def __len__(self):
        return len(self.x)

    def gather(self, rows):
        return self.x[rows] if self.y is None else (self.x[rows], self.y[rows])

    def fingerprint(self):
        return self.x.tobytes()


class Plain(cl.data.Source):
    labels = ("b", "a", "b", "a")

    def __init__(self, version=0):
        self.version = version

    def __len__(self):
        return 4

    def __getitem__(self, row):
        return torch.tensor([float(row)]), self.labels[row]

    def fingerprint(self):
        return self.version


@pytest.mark.parametrize("backend", ["packed", "torch"])
def test_a_packable_source_gives_the_batches_of_the_same_pixels(tmp_path, backend):
    source = Pngs(tmp_path / "all", noise(9), ["dog", "cat", "eel"] * 3)
    options = {"transform": v2.RandomCrop(8), "workers": 1}
    found = epoch(source, backend=backend, **options)
    expected = epoch(cl.data.from_arrays(noise(9), [1, 0, 2] * 3), **options)
    torch.testing.assert_close(
        [column(found), column(found, "y")], [column(expected), column(expected, "y")]
    )
    assert cl.data.as_dataset(source).classes == ["cat", "dog", "eel"]


def test_a_packable_source_is_read_once_until_its_fingerprint_changes(tmp_path, cache):
    assert cl.make_loader(Pngs(tmp_path / "all", noise(40), range(40)), 4).backend == "packed"
    again = Pngs(tmp_path / "all", noise(40), range(40))
    first = epoch(again)
    assert again.reads <= 2 * SPOT_ROWS < len(again)
    assert_same(epoch(cl.data.from_store(next(cache.glob("stores/*")))), first)
    changed = Pngs(tmp_path / "all", noise(40, seed=1), range(40))
    assert not torch.equal(column(epoch(changed)), column(first))


@pytest.mark.parametrize("digests", [lambda rows: rows, lambda rows: 7 - rows, np.zeros_like])
def test_rows_are_told_apart_whatever_their_digests(tmp_path, digests):
    source = Pngs(tmp_path / "all", noise(4), range(4))
    source.digests = digests
    expected = epoch(cl.data.from_arrays(noise(4), range(4)))
    assert torch.equal(column(epoch(source)), column(expected))


def test_two_splits_with_one_fingerprint_are_told_apart(tmp_path):
    for seed in range(2):
        split = Pngs(tmp_path / "all", noise(4, seed=seed), range(4))
        split.fingerprint = lambda: "the file that holds both"
        expected = epoch(cl.data.from_arrays(noise(4, seed=seed), range(4)))
        assert torch.equal(column(epoch(split)), column(expected))
    tables = [Table(np.full((4, 2), value), labels=range(4)) for value in (0.0, 1.0)]
    plains = [Plain(), type("Other", (Plain,), {"__getitem__": lambda *_: (torch.ones(1), "a")})()]
    plains[1].labels = plains[0].labels = None
    for pair in tables, plains:
        for source in pair:
            source.fingerprint = lambda: 0
        first, second = (cl.data.as_dataset(source).digests() for source in pair)
        assert not np.isin(first, second).any()


def test_a_gather_that_sorts_its_rows_or_returns_labels_is_refused():
    table = Table(np.eye(4), labels=range(4))
    table.gather = lambda rows: table.x[np.sort(rows)]
    with pytest.raises(cl.InputError, match=r"differently among other rows.*np\.unique"):
        epoch(table)
    with pytest.raises(cl.InputError, match="let gather return x alone"):
        epoch(Table(np.eye(4), np.arange(4), labels=[1, 0, 3, 2]))


def test_check_dataset_finds_a_random_label():
    with pytest.raises(AssertionError, match="another label at each read"):
        cl.testing.check_dataset(Made(20, lambda row: (torch.ones(1), np.random.randint(9))))


def test_a_gatherable_source_trains_with_labels_or_with_targets():
    x = np.eye(4, dtype=np.float32).repeat(8, 0)
    classes = Table(x, labels=x.argmax(1))
    trainer = toys.trainer(model=torch.nn.Linear(4, 4), lr=1, epochs=5)
    results = trainer.fit(cl.benchmarks.class_incremental(classes, classes, 2))
    assert (results.backend, results.final_accuracy) == ("gather", 1)
    (batch,) = epoch(Table(x, 2 * x), 32)
    assert torch.equal(batch.y, 2 * batch.x)


def test_a_plain_source_is_known_by_its_own_fingerprint():
    first, same, other = (cl.data.as_dataset(Plain(version)) for version in (0, 0, 1))
    assert first.fingerprint() == same.fingerprint() != other.fingerprint()
    assert column(epoch(first, shuffle=False, workers=1), "y").tolist() == [1, 0, 1, 0]


@dataclass
class ByValue(Table):
    x: np.ndarray


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Table(np.zeros((4, 2))), "Table has no labels"),
        (lambda: Table(np.zeros((4, 2)), np.arange(4)), "let gather return x alone"),
        (lambda: Table(np.zeros((4, 2)), labels=[0]), "1 labels for 4 rows"),
        (lambda: Table(np.zeros((2, 2)), labels=[0, None]), r"labels\[1\].* no label"),
        (lambda: ByValue(np.zeros((4, 2))), r"@dataclass\(eq=False\)"),
    ],
)
def test_a_source_that_lacks_something_is_told_what(make, message):
    with pytest.raises(cl.InputError, match=message):
        epoch(make())


def test_check_dataset_passes_sound_data_and_leaves_it_untouched(tmp_path):
    source = Pngs(tmp_path / "all", noise(9), range(9))
    cl.testing.check_dataset(source, v2.RandomCrop(8))
    cl.testing.check_dataset(Made(9, lambda row: (torch.rand(2), row)), torch.neg)
    assert source.reads == 0


def counting():
    reads = count()
    return Made(20, lambda row: (next(reads) * (row == 5), 0))


def reusing():
    buffer = torch.zeros(1)
    return Made(20, lambda row: (buffer.fill_(row), 0))


def falsely_listed():
    dataset = Made(20, lambda row: (torch.zeros(1), int(row == 7)))
    dataset.targets = [0] * 20
    return dataset


class Sorting(Table):
    def gather(self, rows):
        return self.x[np.sort(rows)]


class ByProcess(Plain):
    def fingerprint(self):
        return os.getpid()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Made(20, lambda row: (torch.tensor(1 / (row - 3)), 0)), "Sample 3 raises"),
        (
            lambda: Made(20, lambda row: (np.random.default_rng().random(1) * (row == 5), 0)),
            "Sample 5 differs from one process to the next",
        ),
        (counting, "Sample 5 depends on the rows"),
        (reusing, "overwrites the sample before it"),
        (falsely_listed, "Sample 7 of Made has the label 1"),
        (lambda: Sorting(np.eye(9), labels=range(9)), "as they are asked for"),
        (ByProcess, r"fingerprint\(\) differs"),
    ],
)
def test_check_dataset_names_each_breach_of_the_contract(make, message):
    with pytest.raises(AssertionError, match=message):
        cl.testing.check_dataset(make())


def test_check_dataset_finds_a_transform_that_changes_the_stored_data():
    rows = [(torch.ones(1), 0) for _ in range(24)]
    with pytest.raises(AssertionError, match="differ between no workers and two"):
        cl.testing.check_dataset(rows, lambda x: x.mul_(2))
    assert rows[0][0] == 1
