"""Ready models. Each takes the images' shape (channels, height, width) and the head's size."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn

from cltoolkit.base.errors import InputError, suggestion
from cltoolkit.models.heads import Classifier, Head

SMALL_IMAGE_SIDE = 64


def mlp(
    shape: Sequence[int],
    classes: int = 1,
    tasks: int | None = None,
    *,
    hidden: Sequence[int] = (256, 256),
    dropout: float = 0,
) -> Classifier:
    """Fully connected layers with ReLU."""
    sizes = [math.prod(shape), *hidden]
    layers: list[nn.Module] = [nn.Flatten()]
    for before, after in pairwise(sizes):
        layers += [nn.Linear(before, after), nn.ReLU(), *([nn.Dropout(dropout)] if dropout else [])]
    return Classifier(nn.Sequential(*layers), Head(sizes[-1], classes, tasks))


def cnn(
    shape: Sequence[int],
    classes: int = 1,
    tasks: int | None = None,
    *,
    hidden: Sequence[int] = (32, 64),
    dropout: float = 0,
) -> Classifier:
    """One block of convolution, BatchNorm, ReLU and pooling for each width in `hidden`."""
    widths, layers = [shape[0], *hidden], []
    for before, after in pairwise(widths):
        convolution = nn.Conv2d(before, after, 3, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2, ceil_mode=True)]
    area = math.prod(math.ceil(side / 2 ** len(hidden)) for side in shape[1:])
    backbone = nn.Sequential(*layers, nn.Flatten(), nn.Dropout(dropout))
    return Classifier(backbone, Head(widths[-1] * area, classes, tasks))


def resnet18(
    shape: Sequence[int], classes: int = 1, tasks: int | None = None, *, pretrained: bool = False
) -> Classifier:
    """ResNet-18. From scratch, images up to 64 pixels get the usual 3x3 stem with no pooling."""
    model = from_torchvision("resnet18", shape, classes, tasks, pretrained=pretrained)
    if not pretrained and max(shape[1:]) <= SMALL_IMAGE_SIDE:
        resnet = model.backbone.get_submodule("model")
        resnet.conv1, resnet.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    return model


def from_torchvision(
    name: str,
    shape: Sequence[int],
    classes: int = 1,
    tasks: int | None = None,
    *,
    pretrained: bool = False,
) -> Classifier:
    """Any of torchvision's classification models, with its last layer replaced."""
    from torchvision import models

    if name not in models.list_models(models):
        raise InputError(
            f"torchvision has no model {name!r}. {suggestion(name, models.list_models(models))}"
        )
    settings = (
        {"init_weights": True} if name in ("googlenet", "inception_v3") and not pretrained else {}
    )
    try:
        model = models.get_model(name, weights="DEFAULT" if pretrained else None, **settings)
    except OSError as error:
        raise _no_weights(name, error) from None
    if getattr(model, "aux_logits", False):
        model.aux_logits = False
        for auxiliary in ("AuxLogits", "aux1", "aux2"):
            setattr(model, auxiliary, None)
    last = [n for n, m in model.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)][-1]
    model.set_submodule(last, nn.Identity())
    return _with_head(name, model, shape, classes, tasks)


def from_timm(
    name: str,
    shape: Sequence[int],
    classes: int = 1,
    tasks: int | None = None,
    *,
    pretrained: bool = False,
) -> Classifier:
    """Any timm model, with its head replaced."""
    try:
        import timm
    except ImportError:
        raise InputError(f"The model {name} needs timm. Run: pip install timm") from None
    if ":" not in name and not timm.is_model(name):
        raise InputError(f"timm has no model {name!r}. See timm.list_models() for its names.")
    try:
        model = timm.create_model(name, pretrained=pretrained, num_classes=0)
    except (OSError, RuntimeError) as error:
        raise _no_weights(name, error) from None
    return _with_head(name, model, shape, classes, tasks)


class _AsRgb(nn.Module):
    """Lets a model for colour images take grey ones."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x.expand(-1, 3, -1, -1))


def _with_head(
    name: str, model: nn.Module, shape: Sequence[int], classes: int, tasks: int | None
) -> Classifier:
    backbone = _AsRgb(model).eval()
    try:
        with torch.no_grad():
            features = backbone(torch.zeros(1, *shape)).shape[1]
    except (AssertionError, RuntimeError) as error:
        raise InputError(
            f"{name} cannot take images of shape {tuple(shape)} ({error}). Resize them, with "
            "benchmark.image_size in a config."
        ) from None
    return Classifier(backbone.train(), Head(features, classes, tasks))


def _no_weights(name: str, error: Exception) -> InputError:
    return InputError(
        f"The pretrained weights of {name} cannot be loaded ({error}). Load the model once on a "
        "machine with internet that shares this cache, or set pretrained to false."
    )
