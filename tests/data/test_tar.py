import os
import tarfile

import pytest
import torch
import webdataset

import cltoolkit as cl
from tests.data.shard_files import jpegs, write_members, write_tar

FIRST, SECOND = (data for _, data, _ in jpegs(2))


def labelled(path, first, second, extension="cls"):
    members = [("a.jpg", FIRST), (f"a.{extension}", first)]
    return write_members(path, [*members, ("b.jpg", SECOND), (f"b.{extension}", second)])


def test_webdatasets_own_shards_give_what_it_reads_from_them(tmp_path):
    with webdataset.ShardWriter(str(tmp_path / "%03d.tar"), maxcount=2, verbose=0) as writer:
        for number, (_, data, label) in enumerate(jpegs(5)):
            sample = {"jpg": data, "cls": label, "json": {"kind": "ba"[number % 2]}}
            writer.write({"__key__": f"v1.0/{'long' * 30}{number}", **sample})
    pattern = str(tmp_path / "{000..002}.tar")
    theirs = webdataset.WebDataset(pattern, shardshuffle=False).decode("torchrgb8")
    expected = [(sample["jpg"], sample["cls"]) for sample in theirs]
    torch.testing.assert_close(list(cl.data.from_tar(pattern)), expected)
    named = cl.data.from_tar(pattern, label="json:kind")
    assert (named.classes, named.targets.tolist()) == (["a", "b"], [1, 0, 1, 0, 1])


@pytest.mark.parametrize("suffix", [".tar", ".tar.bz2", ".tar.xz"])
def test_a_folder_as_tar_packs_it_is_a_shard(tmp_path, suffix):
    """Members in any order, hard links, and files that are no samples."""
    (folder := tmp_path / "set").mkdir()
    contents = {"b.cls": b"1", "a.JPG": FIRST, "._a.jpg": b"", "README.md": b"", "a.cls": b"0"}
    for name, data in contents.items():
        (folder / name).write_bytes(data)
    os.link(folder / "a.JPG", folder / "b.jpg")
    with tarfile.open(tmp_path / f"x{suffix}", f"w:{suffix[5:]}") as archive:
        archive.add(folder, ".", recursive=False)
        for name in [*contents, "b.jpg"]:
            archive.add(folder / name, f"./{name}")
    images = cl.data.from_tar(tmp_path / f"x{suffix}")
    assert images.targets.tolist() == [1, 0] and torch.equal(images[0][0], images[1][0])


@pytest.mark.parametrize("text", [b"7", b"7\n", b" 007\r\n", b"\xef\xbb\xbf7", b"7.0", b"7e+00"])
def test_a_number_is_a_number_however_it_was_saved(tmp_path, text):
    assert cl.data.from_tar(labelled(tmp_path / "x.tar", text, b"2")).targets.tolist() == [7, 2]


def test_one_name_has_one_label_in_all_shards(tmp_path):
    labelled(tmp_path / "0.tar", b"eel\n", b"sea lion")
    labelled(tmp_path / "1.tar", "éclair".encode(), b"eel")
    images = cl.data.from_tar(tmp_path)
    assert images.classes == ["eel", "sea lion", "éclair"]
    assert images.targets.tolist() == [0, 1, 2, 0]
    labelled(tmp_path / "2.tar", b"1", b"2")
    with pytest.raises(cl.InputError, match=r"2\.tar: the label 1 stands among .*'eel'"):
        cl.data.from_tar(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *((text, "member b.cls.* no label.*Give every") for text in (b"", b"-1", b"NaN", b"NA\n")),
        *(
            (text, "member b.cls: the label .*(number|control)")
            for text in (b"1.5", b"1 2", b"-3", b"cat\ndog", b'"cat"', b"9" * 30, b"1\0")
        ),
        (b"cat", "member b.cls: the label 'cat' stands among labels such as '3'"),
        ("3".encode("utf-16"), "member b.cls.*as UTF-8"),
    ],
)
def test_a_label_that_is_none_is_named(tmp_path, text, message):
    with pytest.raises(cl.InputError, match=rf"x\.tar.*{message}"):
        cl.data.from_tar(labelled(tmp_path / "x.tar", b"3", text))


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.jpg", "a.txt"], r"sample a in .*x\.tar has \.jpg, \.txt, but no label \.cls.*label="),
        (["a.jpg", "a.cls", "b.cls"], r"sample b in .*x\.tar has \.cls, but no image.*image="),
        (["a.npy", "a.txt"], r"x\.tar has \.npy, \.txt, but no image"),
        (["a.jpg", "a.seg.png", "a.cls"], r"x\.tar .*several images.*image="),
        (["a.jpg", "a.cls", "a.jpg"], r"x\.tar has the member a\.jpg twice"),
        ([], r"no readable image in .*x\.tar"),
    ],
)
def test_a_sample_that_lacks_a_part_is_named(tmp_path, names, message):
    members = [(name, b"1" if name.endswith("cls") else FIRST) for name in names]
    with pytest.raises(cl.InputError, match=message):
        cl.data.from_tar(write_members(tmp_path / "x.tar", members))


def test_image_chooses_among_a_samples_images(tmp_path):
    members = [("a.jpg", FIRST), ("a.right.jpg", SECOND), ("a.cls", b"1")]
    shard = write_members(tmp_path / "x.tar", members)
    widths = [cl.data.from_tar(shard, image)[0][0].shape[2] for image in ("jpg", ".right.jpg")]
    assert widths == [40, 43]


def test_a_json_label_without_its_field_lists_the_fields(tmp_path):
    shard = labelled(tmp_path / "x.tar", b'{"id": 1, "y": 2}', b'{"id": 2}', "json")
    for label, where in ("json", r"a\.json.*id, y"), ("json:y", r"b\.json.*are: id"):
        with pytest.raises(cl.InputError, match=rf"x\.tar has no label.*{where}.*json:FIELD"):
            cl.data.from_tar(shard, label=label)


def header_of(path, name):
    with tarfile.open(path) as archive:
        return archive.getmember(name).offset


BREAKS = {
    "empty": lambda data, at: b"",
    "a web page": lambda data, at: b"<html>Not found</html>" * 50,
    "cut between samples": lambda data, at: data[:at],
    "cut in a header": lambda data, at: data[: at + 100],
    "cut in an image": lambda data, at: data[: at - 700],
    "a bad header": lambda data, at: data[:at] + b"garbage" + data[at + 7 :],
    "a hole": lambda data, at: data[:at] + bytes(1024) + data[at + 1024 :],
    "two joined": lambda data, at: data + data,
}


@pytest.mark.parametrize("how", BREAKS)
def test_a_broken_shard_is_named_and_never_read_in_part(tmp_path, how):
    shard = write_tar(tmp_path / "x.tar", jpegs(4))
    shard.write_bytes(BREAKS[how](shard.read_bytes(), header_of(shard, "0002.cls")))
    with pytest.raises(cl.InputError, match=r"x\.tar is not a whole tar file.*write it again"):
        cl.data.from_tar(shard)


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz"])
@pytest.mark.parametrize("cut", [False, True])
def test_a_broken_compressed_shard_is_named_and_leaves_no_copy(tmp_path, cache, suffix, cut):
    shard = write_tar(tmp_path / f"x.tar.{suffix}", jpegs(4, side=200))
    data = shard.read_bytes()
    shard.write_bytes(data[:-900] + (b"" if cut else bytes(10) + data[-890:]))
    with pytest.raises(cl.InputError, match=f"x.tar.{suffix} is not a whole tar file"):
        cl.data.from_tar(shard)
    assert [path.name for path in cache.glob("indexes/**/*") if path.is_file()] == ["lock"]


@pytest.mark.parametrize("extension", ["txt", "json"])
def test_a_label_whose_image_is_lost_is_not_taken_for_a_note(tmp_path, extension):
    members = [("s01.jpg", FIRST), (f"s01.{extension}", b"4"), (f"README.{extension}", b"Hello")]
    shard = write_members(tmp_path / "x.tar", members)
    assert cl.data.from_tar(shard, label=extension).targets.tolist() == [4]
    shard = write_members(tmp_path / "y.tar", [*members, (f"s02.{extension}", b"5")])
    with pytest.raises(cl.InputError, match=r"sample s02 in .*y\.tar .*no image"):
        cl.data.from_tar(shard, label=extension)


@pytest.mark.parametrize("mark", [b"\\N", b"#REF!", b"NAN", b"<null>", b"NaT"])
def test_a_mark_for_a_missing_value_is_no_class(tmp_path, mark):
    with pytest.raises(cl.InputError, match=r"x\.tar, member b\.cls.* no label"):
        cl.data.from_tar(labelled(tmp_path / "x.tar", b"cat", mark))


def test_a_name_is_one_class_however_its_accents_are_encoded(tmp_path):
    shard = labelled(tmp_path / "x.tar", "caf\u00e9".encode(), "cafe\u0301".encode())
    images = cl.data.from_tar(shard)
    assert images.classes == ["caf\u00e9"] and images.targets.tolist() == [0, 0]
