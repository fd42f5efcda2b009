"""`cl.data.load`, and the configs that go through it."""

import inspect
import shutil

import pytest
from torchvision.transforms import v2

import cltoolkit as cl
from cltoolkit.base.dataset_table import DATASETS
from cltoolkit.data.published import registry
from cltoolkit.experiment.benchmark import build_benchmark
from cltoolkit.experiment.config import load_config
from tests.data.shard_files import CLASSES, jpegs, write_folders, write_parquet, write_tar
from tests.loading.samples import in_order

WRITERS = {"tar": write_tar, "parquet": write_parquet}


def benchmark_of(tmp_path, dataset, root, more=""):
    text = f'[benchmark]\ndataset = "{dataset}"\nroot = "{root}"\nexperiences = 3\n{more}'
    (tmp_path / "config.toml").write_text(text)
    return build_benchmark(load_config(tmp_path / "config.toml"))


def pack(images):
    in_order(images, transform=v2.Resize((8, 8)))


@pytest.mark.parametrize("name", DATASETS)
def test_each_reader_takes_what_its_entry_lists(name):
    entry = DATASETS[name]
    assert {*entry.required} <= {*entry.settings} <= {*inspect.signature(cl.data.load).parameters}
    keys = entry.arguments if entry.is_sharded else (*entry.settings, *entry.arguments)
    inspect.signature(registry.reader_of(name)).bind(**dict.fromkeys(keys) | entry.presets)


def test_a_name_is_found_in_any_letter_case_and_with_any_separators():
    assert [len(split) for split in cl.data.load("Fashion_MNIST sample")] == [5000, 1000]


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize(
    "stems",
    [
        ("train/0", "train/1", "val/0"),
        ("data/train-00000-of-00002", "data/train-00001-of-00002", "data/test-00000-of-00001"),
        ("pets-train-0", "pets-train-1", "pets-validation-0"),
    ],
)
def test_shards_are_split_by_their_paths(tmp_path, kind, stems):
    for stem, count in zip(stems, (6, 3, 3), strict=True):
        WRITERS[kind](tmp_path / "test" / f"{stem}.{kind}", jpegs(count))
    assert [len(split) for split in cl.data.load(kind, tmp_path / "test")] == [9, 3]
    stream = benchmark_of(tmp_path, kind, tmp_path / "test").stream
    assert [(len(one.train), len(one.test)) for one in stream] == [(3, 1)] * 3


def test_classes_of_the_test_shards_are_matched_by_name(tmp_path):
    samples = [(kind, data, CLASSES[label]) for kind, data, label in jpegs(3)]
    write_tar(tmp_path / "train.tar", samples)
    write_tar(tmp_path / "test.tar", samples[2:])
    assert cl.data.load("tar", tmp_path)[1].targets.tolist() == [2]
    write_tar(tmp_path / "test.tar", jpegs(3))
    with pytest.raises(cl.InputError, match=r"test shards.*one kind of label"):
        cl.data.load("tar", tmp_path)


def test_an_unlabelled_test_set_gives_way_to_the_validation_set(tmp_path, caplog):
    write_parquet(tmp_path / "train.parquet", jpegs(6))
    write_parquet(tmp_path / "test.parquet", [(kind, data, -1) for kind, data, _ in jpegs(2)])
    with pytest.raises(cl.InputError, match=r"test\.parquet.* there is no label"):
        cl.data.load("parquet", tmp_path)
    write_parquet(tmp_path / "validation.parquet", jpegs(3))
    assert len(cl.data.load("parquet", tmp_path)[1]) == 3
    assert "The validation shards are the test set" in caplog.text


@pytest.mark.parametrize(
    ("stems", "message"),
    [
        ([], "has none"),
        (["train-0", "other"], r"1 shards name no split, such as .*other\.tar"),
        (["train-0", "train-1"], r"for testing, and has 2, such as train-0\.tar.*test-000\.tar"),
        (["small/train", "large/train", "large/test"], "both hold train shards"),
    ],
)
def test_shards_that_do_not_make_one_pair_are_refused(tmp_path, stems, message):
    for stem in stems:
        write_tar(tmp_path / f"{stem}.tar", [])
    with pytest.raises(cl.InputError, match=message):
        cl.data.load("tar", tmp_path)


def test_a_config_says_that_shards_have_vanished(tmp_path):
    for stem in "train-0", "train-1", "test-0":
        write_tar(tmp_path / f"{stem}.tar", jpegs(3))
    benchmark_of(tmp_path, "tar", tmp_path)
    (tmp_path / "train-1.tar").unlink()
    with pytest.raises(cl.InputError, match="1 shards have vanished"):
        benchmark_of(tmp_path, "tar", tmp_path)


def test_a_config_names_the_fields_in_its_args(tmp_path):
    for split in "train", "test":
        write_parquet(tmp_path / f"{split}.parquet", jpegs(3))
    with pytest.raises(cl.InputError, match="has no column 'fine'"):
        benchmark_of(tmp_path, "parquet", tmp_path, 'args = {label = "fine"}')
    with pytest.raises(cl.InputError, match=r"no argument 'labels'. Did you mean label"):
        benchmark_of(tmp_path, "parquet", tmp_path, 'args = {labels = "fine"}')


def test_a_config_names_the_columns_of_its_lists_in_its_args(tmp_path):
    root = write_folders(tmp_path / "photos", jpegs(6))
    lists = {split: tmp_path / f"{split}.csv" for split in ("train", "test")}
    for start, path in enumerate(lists.values()):
        rows = [f"all,{one.parent.name},{one}\n" for one in sorted(root.glob("*/*"))[start::2]]
        path.write_text("label,Tier,Foto\n" + "".join(rows))
    keys = "".join(f'{split}_list = "{path}"\n' for split, path in lists.items())
    args = 'args = {path_column = "Foto", label_column = "Tier"}'
    stream = benchmark_of(tmp_path, "file-list", root, keys + args).stream
    assert [(len(one.train), len(one.test)) for one in stream] == [(1, 1)] * 3


def test_one_store_is_split_as_its_folder_was(tmp_path, cache):
    root = write_folders(tmp_path / "photos", jpegs(12))
    options = {"test_fraction": 0.5, "seed": 4}
    splits = cl.data.load("image-folder", root, **options)
    pack(splits[0])
    expected = [split.fingerprint() for split in splits]
    shutil.rmtree(root)
    stored = cl.data.load("store", next(cache.glob("stores/*")), **options)
    assert [split.fingerprint() for split in stored] == expected


def test_a_config_reads_a_training_store_and_a_test_store(tmp_path, cache):
    stores = []
    for split, count in ("train", 6), ("test", 3):
        pack(cl.data.image_folder(write_folders(tmp_path / "photos" / split, jpegs(count))))
        stores += set(cache.glob("stores/*")) - set(stores)
    before = benchmark_of(tmp_path, "image-folder", tmp_path / "photos").stream
    expected = [(one.train.fingerprint(), one.test.fingerprint()) for one in before]
    shutil.rmtree(tmp_path / "photos")
    after = benchmark_of(tmp_path, "store", stores[0], f'args = {{test = "{stores[1]}"}}').stream
    assert [(one.train.fingerprint(), one.test.fingerprint()) for one in after] == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["cifar-1000"], "Did you mean cifar100"),
        (["imagenet"], "Give its folder as root"),
        (["file-list"], "needs train_list and test_list"),
        (["fashion-mnist-sample", "data"], "takes no root"),
        (["my.py:splits"], "import and call it"),
    ],
)
def test_a_dataset_that_cannot_be_loaded_says_why(arguments, message):
    with pytest.raises(cl.InputError, match=message):
        cl.data.load(*arguments)
