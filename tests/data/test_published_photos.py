"""ImageNet-R, CUB-200-2011 and DomainNet, on stand-ins in their published layouts."""

import shutil

import pytest

import cltoolkit as cl
from cltoolkit.experiment.benchmark import build_benchmark
from cltoolkit.experiment.config import load_config
from tests.data import layouts
from tests.data.layouts import DOMAINS, labels_shown, wnid


@pytest.fixture(scope="module")
def renditions(tmp_path_factory):
    return layouts.write_imagenet_r(tmp_path_factory.mktemp("renditions"), per_class=5)


def benchmark_of(name, root, *words):
    return build_benchmark(
        load_config(None, [f"benchmark.name={name}", f"benchmark.root={root}", *words])
    )


def paths(images):
    places = zip(images.source_of, images.rows, strict=True)
    return [images.sources[place].names.name(row) for place, row in places]


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize("below", ["", "imagenet-r"])
def test_imagenet_r_holds_out_a_fifth_of_each_class(renditions, below):
    train, test = cl.data.load("imagenet-r", renditions / below)
    assert train.targets.tolist() == sorted([*range(200)] * 4)
    assert test.targets.tolist() == labels_shown(test) == list(range(200))
    assert train.classes == test.classes == [wnid(label) for label in range(200)]
    assert not set(paths(train)) & set(paths(test))


@pytest.mark.parametrize("seed", [0, 1])
def test_imagenet_r_tests_on_the_same_images_under_any_seed(renditions, seed):
    stream = benchmark_of("split-imagenet-r", renditions, f"seed={seed}").stream
    assert [(len(one.classes), len(one.train), len(one.test)) for one in stream] == [
        (20, 80, 20)
    ] * 10
    # Pinned: with another draw, new results could not be compared with earlier ones.
    assert "".join(path[-5] for path in paths(stream[0].test)) == "01131231420301010121"


def test_a_split_copy_of_imagenet_r_keeps_its_split(tmp_path):
    folder = layouts.write_imagenet_r(tmp_path, split=True) / "imagenet-r"
    train, test = cl.data.load("imagenet-r", tmp_path)
    assert paths(test) == [f"{wnid(label)}/art_0.jpg" for label in range(200)]
    assert train.targets.tolist() == labels_shown(train) == test.targets.tolist()
    shutil.rmtree(folder / "test" / wnid(7))
    with pytest.raises(cl.InputError, match=f"test/{wnid(7)} is missing"):
        cl.data.load("imagenet-r", tmp_path)
    shutil.rmtree(folder / "train" / wnid(7))
    with pytest.raises(cl.InputError, match="train has 199 class folders"):
        cl.data.load("imagenet-r", tmp_path)


@pytest.mark.parametrize("below", ["", "CUB_200_2011"])
def test_cub_follows_its_tables_by_id_and_counts_from_zero(tmp_path, below):
    labels = layouts.write_cub(tmp_path, 3) / "CUB_200_2011" / "image_class_labels.txt"
    labels.write_text("\r\n".join(reversed(labels.read_text().splitlines())))
    train, test = cl.data.load("cub200", tmp_path / below)
    assert train.targets.tolist() == labels_shown(train) == [0, 0, 1, 1, 2, 2]
    assert test.targets.tolist() == labels_shown(test) == [0, 1, 2]
    assert train.classes == test.classes == ["001.Bird", "002.Bird", "003.Bird"]
    assert paths(test) == [f"{name}/Bird_1.jpg" for name in test.classes]


def test_split_cub200_has_ten_experiences_of_twenty_classes(tmp_path):
    stream = benchmark_of("split-cub200", layouts.write_cub(tmp_path, 200)).stream
    assert [one.classes for one in stream] == [[*range(n, n + 20)] for n in range(0, 200, 20)]


@pytest.mark.parametrize(
    ("table", "old", "new", "message"),
    [
        ("images.txt", "9 003.Bird/Bird_2.jpg\n", "", r"image 9 is in only one of .*images\.txt"),
        ("images.txt", "2 001", "1 001", r"images\.txt, line 2: .* is not a new id"),
        ("image_class_labels.txt", "9 3", "9", r"labels\.txt, line 9: '9' is not a new id"),
        ("image_class_labels.txt", "9 3", "9 4", r"line 9: '4' is not an id in classes\.txt"),
        ("train_test_split.txt", "9 1", "9 2", r"split\.txt, line 9: '2' is not 0 or 1"),
        ("train_test_split.txt", " 0", " 1", r"split\.txt marks no image 0"),
    ],
)
def test_a_damaged_table_of_cub_is_named(tmp_path, table, old, new, message):
    edit(layouts.write_cub(tmp_path, 3) / "CUB_200_2011" / table, old, new)
    with pytest.raises(cl.InputError, match=message):
        cl.data.load("cub200", tmp_path)


def test_a_lost_image_of_cub_is_named_or_skipped(tmp_path):
    (layouts.write_cub(tmp_path, 3) / "CUB_200_2011/images/002.Bird/Bird_0.jpg").unlink()
    with pytest.raises(cl.InputError, match=r"images\.txt, line 4: there is no file .*skip_bad"):
        cl.data.load("cub200", tmp_path)
    train, _ = cl.data.load("cub200", tmp_path, skip_bad=True, cache_dir=tmp_path / "cache")
    assert train.targets.tolist() == labels_shown(train) == [0, 0, 1, 2, 2]


@pytest.mark.parametrize(("below", "lists"), [("", ""), ("DomainNet", ""), ("", "splits")])
def test_domainnet_keeps_the_labels_of_its_lists(tmp_path, below, lists):
    train, test = cl.data.load("domainnet", layouts.write_domainnet(tmp_path, lists=lists) / below)
    assert train.classes == test.classes == ["axe", "The_Mona_Lisa", "t-shirt", "thing_3", "zebra"]
    assert (len(train), len(test)) == (29, 29)
    for images in (train, test):
        assert images.targets.tolist() == labels_shown(images)


def test_split_domainnet_has_five_experiences_of_69_classes_from_all_domains(tmp_path):
    stream = benchmark_of("split-domainnet", layouts.write_domainnet(tmp_path, 345)).stream
    assert [one.classes for one in stream] == [[*range(n, n + 69)] for n in range(0, 345, 69)]
    assert {path.split("/")[0] for path in paths(stream[4].train)} == set(DOMAINS)


def test_each_domain_is_an_experience_with_its_own_test_set(tmp_path):
    benchmark = benchmark_of("domainnet-domains", layouts.write_domainnet(tmp_path))
    assert (benchmark.classes, benchmark.stream.length) == (5, 6)
    for domain, one, test in zip(DOMAINS, benchmark.stream, benchmark.all_tests(), strict=True):
        assert paths(one.test) == paths(test)
        assert {path.split("/")[0] for path in paths(one.train) + paths(test)} == {domain}
    painting = benchmark.stream[2]
    assert painting.train.targets.tolist() == labels_shown(painting.train) == [0, 1, 3, 4]
    assert painting.test.targets.tolist() == labels_shown(painting.test) == [0, 2, 3, 4]


def test_lists_of_domainnet_that_disagree_are_refused(tmp_path):
    folder = layouts.write_domainnet(tmp_path) / "DomainNet"
    edit(folder / "sketch_test.txt", " 4\n", " 7\n")
    with pytest.raises(cl.InputError, match=r"sketch_test\.txt has the label 7, but no .* label 5"):
        cl.data.load("domainnet", tmp_path)
    edit(folder / "real_test.txt", " 0\n", " 4\n")
    with pytest.raises(cl.InputError, match=r"4 is zebra in .*, but axe in .*real_test\.txt"):
        cl.data.load("domainnet", tmp_path)


@pytest.mark.parametrize(
    ("lost", "message"),
    [("real", r"real is missing\. Unpack real\.zip"), ("real_test.txt", r"real_test\.txt is miss")],
)
def test_a_lost_part_of_domainnet_is_named(tmp_path, lost, message):
    (layouts.write_domainnet(tmp_path) / "DomainNet" / lost).rename(tmp_path / "away")
    with pytest.raises(cl.InputError, match=message):
        cl.data.load("domainnet", tmp_path)


@pytest.mark.parametrize(
    ("name", "lacks"),
    [
        ("split-imagenet-r", "n01443537"),
        ("split-cub200", "images.txt"),
        ("split-domainnet", "clipart_train.txt"),
        ("domainnet-domains", "clipart_train.txt"),
    ],
)
def test_a_wrong_root_is_told_what_it_lacks(tmp_path, name, lacks):
    with pytest.raises(cl.InputError, match=rf"{tmp_path}.*{lacks}.*benchmark\.root"):
        benchmark_of(name, layouts.write_class_folders(tmp_path))
