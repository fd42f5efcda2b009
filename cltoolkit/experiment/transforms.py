"""Build the transforms that a config describes."""

import inspect
from typing import Any

import torch
from torchvision.transforms import v2

from cltoolkit.augment.transforms import CENTER_CROP_SHARE, Transform, run_on_first, steps_of
from cltoolkit.base.dataset_table import DATASETS, OWN_IMAGES
from cltoolkit.base.errors import InputError
from cltoolkit.data.dataset import Dataset
from cltoolkit.experiment import imports
from cltoolkit.experiment.preprocessing import has_earlier_defaults, models_preprocessing
from cltoolkit.experiment.schema import Config


def build_transforms(
    config: Config, examples: Dataset
) -> tuple[Transform | None, Transform | None]:
    """Build the training and evaluation transforms. The second is None if it is to be derived."""
    section = config.benchmark
    for_evaluation = _imported(section.eval_transform, "benchmark.eval_transform")
    if section.transform is not None:
        if config.train.augment:
            raise InputError("train.augment and benchmark.transform are both set. Keep one.")
        return _imported(section.transform, "benchmark.transform"), for_evaluation
    entry = DATASETS.get(section.dataset) if section.stream is None else None
    usual = entry.transforms if entry else None
    augment = (
        config.train.augment if config.train.augment is not None else usual.augment if usual else ()
    )
    if config.train.augment is None and usual is OWN_IMAGES and has_earlier_defaults(config):
        augment = (*augment, "flip")
    pretrained = models_preprocessing(config)
    side = section.image_size or (pretrained and pretrained.side) or (usual and usual.image_size)

    start: list[Any] = [v2.Pad(section.pad)] if section.pad else []
    shape = shape_after(v2.Compose(start) if start else None, examples)
    size = (side, side) if side else shape[1:]
    fit = [v2.Resize(side), v2.CenterCrop(side)] if side else []
    has_own_fit = pretrained is not None and pretrained != pretrained.as_earlier()
    if pretrained is not None and side:
        fit = pretrained.fitting(side)
    plain = start + fit
    augmented = list(start)
    if "resized-crop" in augment:
        resampling = pretrained.resampling() if pretrained else {}
        augmented.append(v2.RandomResizedCrop(size, **resampling))
        if not has_own_fit:
            plain = [*start, v2.Resize(round(max(size) / CENTER_CROP_SHARE)), v2.CenterCrop(size)]
    elif "crop" in augment:
        augmented += [*fit[:1], v2.RandomCrop(size, padding=max(1, round(max(size) / 8)))]
    else:
        augmented += fit
    optional = {
        "flip": v2.RandomHorizontalFlip(),
        "brightness": v2.ColorJitter(brightness=63 / 255),
        "color-jitter": v2.ColorJitter(0.4, 0.4, 0.4),
        "autoaugment": v2.AutoAugment(v2.AutoAugmentPolicy.CIFAR10),
        "randaugment": v2.RandAugment(),
    }
    augmented += [step for name, step in optional.items() if name in augment]

    end: list[Any] = (
        [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)] if len(shape) == 3 else []
    )
    if section.normalize and section.mean is not None and section.std is not None:
        if not {len(section.mean), len(section.std)} <= {1, shape[0]}:
            raise InputError(
                f"Give benchmark.mean and benchmark.std one value per channel: {shape[0]}."
            )
        end.append(v2.Normalize(section.mean, section.std))
    elif section.normalize and pretrained is not None:
        end += pretrained.normalising(shape[0])
    elif section.normalize and usual is not None:
        end.append(v2.Normalize(*(_for_channels(values, shape[0]) for values in usual[:2])))
    training = augmented + end + ([v2.RandomErasing()] if "erase" in augment else [])
    if not training:
        return None, for_evaluation
    return v2.Compose(training), for_evaluation or v2.Compose([*plain, *end] or [v2.Identity()])


def shape_after(transform: Transform | None, examples: Dataset) -> tuple[int, ...]:
    """Return the shape of one sample as the model gets it."""
    return tuple(getattr(run_on_first(steps_of(transform), examples), "shape", ()))


def _for_channels(values: Any, channels: int) -> list[float]:
    return list(values) if channels == len(values) else [sum(values) / len(values)]


def _imported(path: str | None, key: str) -> Any:
    """Import a transform. Call it first if it is a class or a function of no arguments."""
    found = None if path is None else imports.load(path, key)
    is_maker = inspect.isclass(found) or (
        inspect.isfunction(found) and not inspect.signature(found).parameters
    )
    return found() if is_maker else found  # type: ignore[misc]
