"""Read CORe50 (Lomonaco and Maltoni), from its images and the file lists of its scenarios."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from cltoolkit.base.errors import InputError, suggestion, whole_number
from cltoolkit.data.convert import concat
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.formats.file_lists import file_list
from cltoolkit.data.formats.image_files import ImageFiles
from cltoolkit.data.index import grouped
from cltoolkit.data.locations import Location
from cltoolkit.data.published.roots import given

_IMAGES = "core50_128x128"
_RUNS = 10
# Each scenario's archive, its folder, and its number of training batches.
_SCENARIOS = {
    "nc": ("batches_filelists", "NC_inc", 9),
    "ni": ("batches_filelists", "NI_inc", 8),
    "nicv2-79": ("batches_filelists_NICv2", "NIC_v2_79", 79),
    "nicv2-196": ("batches_filelists_NICv2", "NIC_v2_196", 196),
    "nicv2-391": ("batches_filelists_NICv2", "NIC_v2_391", 391),
}
_CATEGORIES = (
    *("plug_adapter", "mobile_phone", "scissor", "light_bulb", "can"),
    *("glass", "ball", "marker", "cup", "remote_control"),
)
# The images of the object that the makers call plug_adapter1 are in folders named o1.
_OBJECTS = [f"{category}{number}" for category in _CATEGORIES for number in range(1, 6)]
_NAME_OF = {f"o{number}": name for number, name in enumerate(_OBJECTS, 1)}


def core50(
    root: Location,
    scenario: str,
    run: int = 0,
    *,
    skip_bad: bool = False,
    cache_dir: Location | None = None,
) -> tuple[list[Callable[[], Dataset]], Dataset]:
    """Return a builder for each training batch, in the order of `run`, and the test set.

    A batch's list is read when its builder is called. Labels are the lists' own, of 50 objects.
    """
    if scenario not in _SCENARIOS:
        raise InputError(f"CORe50 has no scenario {scenario!r}. {suggestion(scenario, _SCENARIOS)}")
    if whole_number("run", run, 0) >= _RUNS:
        raise InputError(f"run is {run}. CORe50 has the runs 0 to {_RUNS - 1}.")
    folder = given(root, "CORe50")
    if folder.name == _IMAGES and not (folder / _IMAGES).is_dir():
        folder = folder.parent
    if not (folder / _IMAGES).is_dir():
        raise InputError(f"{folder} has no folder {_IMAGES}. Unpack {_IMAGES}.zip there.")
    *batch_lists, test_list = _lists(folder, scenario, run)
    read = partial(file_list, root=folder / _IMAGES, skip_bad=skip_bad, cache_dir=cache_dir)
    test = read(test_list)
    names = _object_names(test)
    return [partial(_batch, read, path, names) for path in batch_lists], replace(test, names=names)


def core50_splits(root: Location, scenario: str, **options: Any) -> tuple[Dataset, Dataset]:
    """Read all training batches as one dataset, and the test set. `options` are `core50`'s."""
    batches, test = core50(root, scenario, **options)
    return concat(build() for build in batches), test


def _lists(folder: Path, scenario: str, run: int) -> list[Path]:
    """Find the training lists and then the test list, so that a missing one raises at once."""
    archive, name, batches = _SCENARIOS[scenario]
    places = [folder / archive / name / f"run{run}", folder / name / f"run{run}"]
    place = next((place for place in places if place.is_dir()), None)
    if place is None:
        raise InputError(f"{folder} has no lists for {name}/run{run}. Unpack {archive}.zip there.")
    names = [*(f"train_batch_{batch:02d}" for batch in range(batches)), "test"]
    paths = [place / f"{name}_filelist.txt" for name in names]
    for path in paths:
        if not path.is_file():
            raise InputError(f"{path} is missing. Unpack {archive}.zip again.")
    return paths


def _object_names(test: Dataset) -> tuple[str, ...]:
    """Name each label's object from its paths, since NC numbers objects as they arrive."""
    source = cast(ImageFiles, test.sources[0])
    names = test.classes
    for label, where in grouped(test.targets):
        names[label] = _NAME_OF.get(
            source.names.path(test.rows[where[0]]).parent.name, names[label]
        )
    return tuple(names)


def _batch(read: Callable[[Path], Dataset], path: Path, names: tuple[str, ...]) -> Dataset:
    batch = read(path)
    if batch.targets.max() >= len(names):
        raise InputError(
            f"{path} has the label {batch.targets.max()}, which the test list lacks. Take both "
            "from one run of the published lists."
        )
    return replace(batch, names=names)
