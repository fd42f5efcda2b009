"""Read DomainNet (Peng et al.), from the images and file lists of its six domains."""

from dataclasses import replace
from pathlib import Path
from typing import cast

from cltoolkit.base.errors import InputError
from cltoolkit.data.dataset import Dataset, join
from cltoolkit.data.formats.file_lists import file_list
from cltoolkit.data.formats.image_files import ImageFiles
from cltoolkit.data.index import grouped
from cltoolkit.data.locations import Location
from cltoolkit.data.published.roots import given, inner_or_own

_DOMAINS = ("clipart", "infograph", "painting", "quickdraw", "real", "sketch")
_REMEDY = "Take all twelve lists from one version of DomainNet."


def domainnet(
    root: Location, *, skip_bad: bool = False, cache_dir: Location | None = None
) -> tuple[Dataset, Dataset]:
    """Read all six domains together."""
    trains, tests = domainnet_by_domain(root, skip_bad=skip_bad, cache_dir=cache_dir)
    return join(trains), join(tests)


def domainnet_by_domain(
    root: Location, *, skip_bad: bool = False, cache_dir: Location | None = None
) -> tuple[list[Dataset], list[Dataset]]:
    """Read the training sets and the test sets of the domains, in alphabetical order.

    Labels are the lists' own. Numbering each domain's folders would give others: the lists do not
    sort capitals first, and painting_train.txt has no t-shirt.
    """
    folder = inner_or_own(given(root, "DomainNet"), "domainnet")
    lists = [
        _find_list(folder, domain, split) for split in ("train", "test") for domain in _DOMAINS
    ]
    listed = {
        path: file_list(path, folder, skip_bad=skip_bad, cache_dir=cache_dir) for path in lists
    }
    names = _class_names(listed)
    parts = [replace(images, names=names) for images in listed.values()]
    return parts[: len(_DOMAINS)], parts[len(_DOMAINS) :]


def _find_list(folder: Path, domain: str, split: str) -> Path:
    name = f"{domain}_{split}.txt"
    path = next((p for p in (folder / name, folder / "splits" / name) if p.is_file()), None)
    if path is None:
        raise InputError(
            f"{folder / name} is missing. Set benchmark.root (root in Python) to the folder with "
            "DomainNet's six domains, and put their lists there: the archives do not hold them."
        )
    if not (folder / domain).is_dir():
        raise InputError(f"{folder / domain} is missing. Unpack {domain}.zip in {folder}.")
    return path


def _class_names(listed: dict[Path, Dataset]) -> tuple[str, ...]:
    """Name each label by its class folder. Use all lists, since one list may lack a class."""
    found: dict[int, tuple[str, Path]] = {}
    for path, images in listed.items():
        source = cast(ImageFiles, images.sources[0])
        for label, where in grouped(images.targets):
            name = source.names.path(images.rows[where[0]]).parent.name
            first_name, first_path = found.setdefault(label, (name, path))
            if name != first_name:
                raise InputError(
                    f"The label {label} is {first_name} in {first_path}, but {name} in {path}. "
                    f"{_REMEDY}"
                )
    for label in range(len(found)):
        if label not in found:
            raise InputError(
                f"{found[max(found)][1]} has the label {max(found)}, but no list has an image "
                f"with the label {label}. {_REMEDY}"
            )
    return tuple(found[label][0] for label in range(len(found)))
