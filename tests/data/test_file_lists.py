import os

import pytest

from cltoolkit import InputError
from cltoolkit.data.formats.file_lists import file_list
from tests.data.layouts import labels_shown, write_image

IMAGES = {"a/one.png": 1, "a/two words.png": 0, "b/x,y 2.png": 2}


@pytest.fixture
def read(tmp_path):
    for name, label in IMAGES.items():
        write_image(tmp_path / name, label)

    def read(text, **options):
        (tmp_path / "list.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return file_list(tmp_path / "list.csv", **options)

    return read


SAVED_FORMS = {
    "spaces": "a/one.png {1}\na/two words.png {0}\n",
    "aligned": "  a/one.png        {1}  \na/two words.png\t{0}",
    "spaces and a header": "path label\na/one.png {1}\na/two words.png {0}\n",
    "spaces, label first": 'label file\n"{1}" a/one.png\n{0} a/two words.png\n',
    "spaces and quotes": '"a/one.png" "{1}"\n\'a/two words.png\' {0}\n',
    "commas": "a/one.png,{1}\na/two words.png,{0}\n",
    "tabs": "a/one.png\t{1}\na/two words.png\t{0}\n",
    "bars": "a/one.png | {1}\na/two words.png | {0}\n",
    "excel": "\ufeffsep=;\r\nFile Name;CLASS\r\na\\one.png;{1}\r\na\\two words.png;{0}\r\n;\r\n",
    "bom on a row": "\ufeffa/one.png,{1}\ra/two words.png,{0}\r",
    "quotes": '"Path" , "Label"\n"a/one.png" , "{1}" \n "a/two words.png", {0}\n',
    "pandas": ',label,note,image_path\n0,{1},,a/one.png\n1,{0},"a,\nb",a/two words.png\n',
    "title": 'My "pets, 2024,,\n,,\npath,label,\na/one.png,{1},\n\n,,\na/two words.png,{0},,\n',
    "unknown header": "Foto;Tier\na/one.png;{1}\na/two words.png;{0}\n",
    "empty first column": ",a/one.png,{1}\n,a/two words.png,{0}\n",
    "joined": "path,label\na/one.png,{1}\npath,label\na/two words.png,{0}\n",
    "joined, with marks": (
        "\ufeffsep=,\r\npath,label\r\na/one.png,{1}\r\n"
        "\ufeffsep=,\r\nFile,Class\r\na/two words.png,{0}\r\n"
    ),
    "joined, with no header": "\ufeffa/one.png {1}\n\ufeffa/two words.png {0}\n",
    "joined, the second with a header": "a/one.png,{1}\npath,label\na/two words.png,{0}\n",
    "three columns": 'path label split\na/one.png "{1}" val\na/two words.png {0} val\n',
    "four columns": 'id class name file name by\n1 "{1}" a/one.png x\n2 {0} a/two words.png y\n',
    "a title that names the columns": "Images and labels\na/one.png,{1}\na/two words.png,{0}\n",
    "comments": "# from b.png on\n./a/one.png {1}\n# b/gone.png 4\na/two words.png {0}\n",
    "label beats class": "class,path,label\nz,a/one.png,{1}\nz,a/two words.png,{0}\n",
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_a_list_reads_the_same_however_it_was_saved(read, form):
    for names in None, ("cat", "sea lion"):
        images = read(SAVED_FORMS[form].format(*(names or (0, 1))))
        assert images.targets.tolist() == labels_shown(images) == [1, 0]
        assert images.names == names


@pytest.mark.parametrize("separator", ", ")
def test_columns_are_chosen_by_their_headings(read, separator):
    text = "Tier label Foto\n1 7 a/one.png\n".replace(" ", separator)
    assert read(text, path_column="foto").targets.tolist() == [7]
    assert read(text, path_column="Foto", label_column="Tier").targets.tolist() == [1]


@pytest.mark.parametrize("text", ["a/one.png,1\n", "path,label\na/one.png,1\n"])
def test_a_chosen_column_that_is_not_there_is_refused(read, text):
    with pytest.raises(InputError, match="no header with 'fine'"):
        read(text, label_column="fine")


@pytest.mark.parametrize("text", ["b/x,y 2.png 2", '"b/x,y 2.png",2', "b/x,y 2.png;2"])
def test_a_path_may_hold_commas_and_spaces(read, text):
    assert labels_shown(read(text)) == [2]


@pytest.mark.parametrize("label", ["30", "30.0", "30,00", "030", "+30", "3.000000e+01"])
def test_whole_numbers_are_kept_however_they_are_spelled(read, label):
    assert read(f"a/one.png;{label}\na/one.png;7").targets.tolist() == [30, 7]


def test_one_name_in_two_unicode_forms_is_one_class(read):
    images = read("a/one.png,caf\u00e9\na/one.png,cafe\u0301\na/one.png,a\na/one.png,A\n")
    assert images.classes == ["A", "a", "café"]


@pytest.mark.parametrize("mark", ["n/a", "<NA>", "None", "\\N", "-", "?", "#REF!", "#WERT!"])
def test_a_mark_for_a_missing_value_is_no_class(read, mark):
    with pytest.raises(InputError, match=r"line 2: .*(lacks a path or a label|missing value)"):
        read(f"a/one.png,cat\na/one.png,{mark}\na/one.png,dog\n")


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["freight train", "bus", "#hash"], ["#hash", "bus", "freight train"]),
        (["cat", "cat\u200b", "sea\u00a0lion", "sea lion"], ["cat", "sea lion"]),
        (["fig", "\ufb01n", "fox"], ["fig", "\ufb01n", "fox"]),
    ],
)
def test_labels_are_one_class_only_where_they_are_the_same_text(read, labels, classes):
    assert read("".join(f"a/one.png {label}\n" for label in labels)).classes == classes


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["x\u00b2", "x2"], "looks like"),
        (["a", "b", "c", "?"], "may mean no label"),
        (["wave", "none"], "'none' may mean no label"),
        (["01", "1"], "same number as '01'"),
        (["cat art", "dog art"], "may be one name, or end in a third column"),
    ],
)
def test_a_label_that_could_mean_two_things_is_refused(read, labels, message):
    with pytest.raises(InputError, match=message):
        read("".join(f"a/one.png {label}\n" for label in labels))


def test_a_list_of_several_splits_is_refused(read):
    with pytest.raises(InputError, match="splits test and train"):
        read("path,label,split\na/one.png,1,train\na/one.png,1,test\n")


def test_paths_start_from_root_or_are_absolute(read, tmp_path):
    images = read(f"one.png 1\n{tmp_path}/b/x,y 2.png 2\n", root=tmp_path / "a", grey=True)
    assert [images[row][0].shape for row in range(2)] == [(1, 8, 8)] * 2


@pytest.mark.parametrize("listed", ["\u00e9", "e\u0301"])
@pytest.mark.parametrize("stored", ["\u00e9", "e\u0301"])
def test_accented_paths_are_found_between_macos_and_linux(read, tmp_path, listed, stored):
    write_image(tmp_path / f"caf{stored}/x/th{stored}.png", 4)
    assert labels_shown(read(f"caf{listed}/x/th{listed}.png,4")) == [4]


def test_files_need_no_extension(read, tmp_path):
    (tmp_path / "a/one.png").rename(tmp_path / "a/one")
    assert labels_shown(read("a/one 1\na/two words.png 0\n")) == [1, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lists no images"),
        ("path,label\n", "lists no images"),
        ("title\n1,a/one.png\n", "line 2: '1,a/one.png' .* header"),
        ("a/one.png\na/one.png,1\n", "line 1: 'a/one.png' is not"),
        ("just some words\n", "line 1: 'just some words' is not"),
        ("a/one.png,1,train\n", "line 1: .* 3 values.* header"),
        ("a/one.png 1 4\n", "line 1: .* 3 values.* header"),
        ("a/one.png cat train\na/one.png dog val\n", "line 2: .*'dog val' ends in a third column"),
        ("a/one.png cat\na/one.png cat test\n", "line 2: .*'cat test' ends in a third column"),
        ("a/one.png cat\tphoto\n", "line 1: .* 3 values"),
        ("path label split\na/one.png sea lion val\n", "line 2: .* 4 values, not 3.* quotes"),
        ("path note label\na/one.png cat\na/one.png x dog\n", "line 2: .* 2 values, not 3"),
        ("path label split\na/one.png cat val\na/one.png val\n", "line 3: .* 2 values, not 3"),
        ("path,label\na/one.png,catpath,label\n", "line 2: .* two lines in one"),
        ("a/one.png,cat\ufeffa/one.png,dog\n", "line 1: .* two lines in one"),
        ("path label\na/one.png catpath label\n", "line 2: .* two lines in one"),
        ("a/one.png,b/mask.png\n", "line 1: .* an image as its label"),
        ("a/one.png cata/one.png dog\n", "line 1: .* two lines in one"),
        ("path,label\na/one.png,1\nlabel,path\n1,a/one.png\n", "line 3: .* other columns"),
        ("path,label\na/one.png,1\npath;label\na/one.png;1\n", "line 3: .* with ',' between"),
        ("path,label\na/one.png,cat, big\n", "line 2: .* 3 values.* quotes"),
        ("a/one.png 1\na/two words.png\n", "line 2: .* lacks a path or a label"),
        ("a/one.png,1\na/one.png;1\n", "line 2: .* with ',' between"),
        ("path,label\n\na/one.png,#N/A\n", "line 3: .* lacks a path or a label"),
        ("path,label\n,1\n", "line 2: .* lacks a path or a label"),
        ('path,label,note\na/one.png,1,"oh\na/one.png,1,\n', "line 2: .* Close its quotes"),
        ("path,class,category\na/one.png,1,2\n", "line 1: .* 'class' and 'category'.*label_column"),
        ("a/one.png,1\na/one.png,2\na/one.png,l\n", "line 3: the label 'l' .* only numbers"),
        ("a/one.png,1\na/one.png,2.5\n", "line 2: the label '2.5' is not a whole number"),
        ("a/one.png,-1\n", "line 1: the label '-1' means that there is no label"),
        ("a/one.png,1e30\n", "line 1: the label '1e30' is not a whole number"),
        ("a/one.png;1.000\n", "line 1: the label '1.000' .* digits only"),
        ("a/one.png,cat\na/one.png,Cat\n", "line 2: the label 'Cat' differs from 'cat'"),
        ("a/one.png,cat\na/one.png,cat.\n", "line 2: the label 'cat.' differs from 'cat'"),
        ("a/one.png,cat\0\n", "line 1: .* control character"),
        (b"a/one.png,cat\na/one.png,caf\xe9\n", "line 2: .* Save the list as UTF-8"),
        ("a/one.png,1".encode("utf-16"), "line 1: .* Save the list as UTF-8"),
        ("a/one.png,1\n\nb/gone.png,1\n", "line 3: there is no file .*b/gone.png.*skip_bad"),
        ("one.png,1\n", "line 1: there is no file .*benchmark.root"),
    ],
)
def test_a_doubtful_list_is_refused_with_its_line_and_a_remedy(read, text, message):
    with pytest.raises(InputError, match=f"list.csv.*{message}"):
        read(text)


def test_a_missing_list_is_named(tmp_path):
    with pytest.raises(InputError, match=r"gone\.txt cannot be read: No such file"):
        file_list(tmp_path / "gone.txt")


def test_skip_bad_leaves_out_missing_images_but_does_not_hide_a_wrong_root(read, caplog):
    images = read("a/one.png,1\nb/gone.png,5\na/two words.png,0\n", skip_bad=True)
    assert images.targets.tolist() == labels_shown(images) == [1, 0]
    assert "Skipped 1 " in caplog.text
    with pytest.raises(InputError, match=r"benchmark\.root"):
        read("one.png,1\n", skip_bad=True)


def test_a_long_list_shows_a_lost_folder_without_a_look_at_every_file(read, monkeypatch):
    looks, stat = [], os.stat
    monkeypatch.setattr(os, "stat", lambda path, **kw: looks.append(path) or stat(path, **kw))
    with pytest.raises(InputError, match="lost/"):
        read("a/one.png 1\n" * 9000 + "lost/one.png 2\n" * 200 + "a/one.png 1\n" * 9000)
    assert len(looks) < 300
