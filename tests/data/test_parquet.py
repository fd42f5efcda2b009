import sys

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import cltoolkit as cl
from tests.data.shard_files import jpegs, write_folders, write_parquet

FIRST, SECOND = (data for _, data, _ in jpegs(2))


def table_at(path, **columns):
    pq.write_table(pa.table(columns), path, compression="none")
    return path


def test_hugging_faces_layout_gives_its_images_and_class_names(tmp_path):
    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=["eel", "ant", "ox"])}
    columns = {"image": [{"bytes": data, "path": "x.jpg"} for data in (FIRST, SECOND)]}
    rows = datasets.Dataset.from_dict(columns | {"label": [1, 0]}, datasets.Features(features))
    rows.to_parquet(tmp_path / "x.parquet")
    images = cl.data.from_parquet(tmp_path / "x.parquet")
    assert images.classes == ["eel", "ant", "ox"]
    expected = [(row["image"], row["label"].item()) for row in rows.with_format("torch")]
    torch.testing.assert_close(list(images), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"use_dictionary": True},
        {"use_dictionary": True, "dictionary_pagesize_limit": 2000, "write_batch_size": 1},
        {"use_dictionary": False, "data_page_size": 1, "write_batch_size": 1},
        {"use_dictionary": False, "data_page_version": "2.0", "write_page_checksum": True},
        {"use_dictionary": False, "column_encoding": {"image": "DELTA_LENGTH_BYTE_ARRAY"}},
        {"compression": {"label": "zstd", "image": "none"}},
    ],
    ids=str,
)
def test_uncompressed_images_are_read_in_place_in_any_page_layout(tmp_path, cache, options):
    samples = sorted(jpegs(6) * 2, key=lambda sample: sample[2])  # with repeats
    path = write_parquet(tmp_path / "x.parquet", samples, row_group_size=7, **options)
    folders = cl.data.image_folder(write_folders(tmp_path / "folders", samples))
    torch.testing.assert_close(list(cl.data.from_parquet(path)), list(folders))
    assert not list(cache.rglob("*.copy"))


@pytest.mark.parametrize(
    ("labels", "targets", "classes"),
    [
        (pa.array([2.0, 0.0]), [2, 0], ["0", "1", "2"]),
        (pa.array([True, False]), [1, 0], ["0", "1"]),
        (pa.array(["ox", "ant"]), [1, 0], ["ant", "ox"]),
        (pa.array(["ox", "ant"]).dictionary_encode(), [1, 0], ["ant", "ox"]),
    ],
)
def test_labels_may_be_numbers_or_names(tmp_path, labels, targets, classes):
    photos = pa.array([FIRST, SECOND], pa.large_binary())
    images = cl.data.from_parquet(table_at(tmp_path / "x.pq", img=photos, y=labels), "img", "y")
    assert (images.targets.tolist(), images.classes) == (targets, classes)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"img": [FIRST], "label": [0]}, "has no column 'image'. It has img, label.*image="),
        ({"image": [FIRST], "fine": [0]}, "has no column 'label'. It has image, fine.*label="),
        ({"image": [FIRST] * 2, "label": [0, None]}, "row 1 of 'label'.* no label.*Give"),
        ({"image": [FIRST], "label": [-1]}, "row 0 .* no label"),
        ({"image": [FIRST], "label": [[1, 2]]}, r"row 0 .* the label \[1, 2\] is not one"),
        ({"image": ["a.jpg"], "label": [0]}, "holds string, not the bytes.*from_rows"),
        (
            {"image": [{"bytes": FIRST}, {"bytes": None}], "label": [0, 0]},
            "has no image bytes in row 1.*embedded",
        ),
    ],
)
def test_a_missing_column_or_value_is_named(tmp_path, columns, message):
    with pytest.raises(cl.InputError, match=rf"x\.parquet,? {message}"):
        cl.data.from_parquet(table_at(tmp_path / "x.parquet", **columns))


@pytest.mark.parametrize(
    "damage", [lambda d: b"", lambda d: d[:-100], lambda d: d[:4] + bytes(2000) + d[2004:]]
)
def test_a_broken_file_is_named(tmp_path, damage):
    path = write_parquet(tmp_path / "x.parquet", jpegs(4))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(cl.InputError, match=r"x\.parquet is not a whole Parquet.*write it again"):
        cl.data.from_parquet(path)


def test_without_pyarrow_the_error_says_how_to_get_it(tmp_path, monkeypatch):
    path = write_parquet(tmp_path / "x.parquet", jpegs(1))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(cl.InputError, match="pip install pyarrow"):
        cl.data.from_parquet(path)


def test_files_that_were_joined_with_cat_are_not_read_in_part(tmp_path):
    parts = [table_at(tmp_path / f"{n}.parquet", image=[FIRST], label=[n]) for n in (0, 1)]
    (tmp_path / "both.parquet").write_bytes(b"".join(part.read_bytes() for part in parts))
    with pytest.raises(cl.InputError, match=r"both\.parquet is several Parquet files"):
        cl.data.from_parquet(tmp_path / "both.parquet")
