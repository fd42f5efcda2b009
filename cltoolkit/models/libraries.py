"""Models of torchvision, timm and transformers, each with a head of ours.

`shape` is the images' (channels, height, width). Without it, a pretrained model takes its own, and
the trainer gives a benchmark that has no transform the model's. With it, images keep their size,
and still get a pretrained model's mean and deviation.
"""

import importlib
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from PIL import Image
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from cltoolkit.base import files
from cltoolkit.base.errors import InputError, suggestion
from cltoolkit.models.heads import Classifier, Head
from cltoolkit.models.preprocessing import Preprocessing


def from_torchvision(
    name: str,
    shape: Sequence[int] | None = None,
    classes: int = 1,
    tasks: int | None = None,
    *,
    pretrained: bool | None = None,
) -> Classifier:
    """Any of torchvision's classification models, with its last layer replaced."""
    from torchvision import models

    usual = torchvision_preprocessing(name)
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
    return _with_head(name, _AsRgb(model), shape, classes, tasks, usual, pretrained)


def torchvision_preprocessing(name: str) -> Preprocessing:
    from torchvision import models

    if name not in models.list_models(models):
        raise InputError(
            f"torchvision has no model {name!r}. {suggestion(name, models.list_models(models))}"
        )
    own = models.get_model_weights(name).DEFAULT.transforms()
    return Preprocessing(
        own.crop_size[0],
        tuple(own.mean),
        tuple(own.std),
        own.interpolation.value,
        own.crop_size[0] / own.resize_size[0],
    )


def from_timm(
    name: str,
    shape: Sequence[int] | None = None,
    classes: int = 1,
    tasks: int | None = None,
    *,
    pretrained: bool | None = None,
    **arguments: Any,
) -> Classifier:
    """Any timm model, by its name or its folder. `arguments` go to `timm.create_model`.

    A folder, or a name with a tag such as resnet18.a1_in1k, is `pretrained` unless you say not.
    """
    timm = _imported("timm", name)
    source = _timm_source(name)
    if pretrained is None and names_timm_weights(name):
        pretrained = True
    try:
        model = timm.create_model(source, pretrained=bool(pretrained), num_classes=0, **arguments)
    except TypeError as error:
        raise _bad_arguments(name, error) from None
    except (OSError, RuntimeError) as error:
        raise _no_weights(name, error) from None
    usual = _of_timm(model.pretrained_cfg, arguments)
    return _with_head(name, _AsRgb(model), shape, classes, tasks, usual, pretrained)


def names_timm_weights(name: str) -> bool:
    source = _timm_source(name)
    return ":" in source or "." in source


def timm_preprocessing(name: str, **arguments: Any) -> Preprocessing:
    timm = _imported("timm", name)
    try:
        with torch.device("meta"):  # only its description is wanted
            description = timm.create_model(_timm_source(name)).pretrained_cfg
    except (OSError, RuntimeError) as error:
        raise _no_weights(name, error) from None
    return _of_timm(description, arguments)


def _of_timm(description: dict[str, Any], arguments: dict[str, Any]) -> Preprocessing:
    size = arguments.get("img_size") or description["input_size"]
    side = size if isinstance(size, int) else size[-1]
    scale = tuple(description["mean"]), tuple(description["std"])
    fit = description.get("interpolation") or "bilinear", description.get("crop_pct") or 1
    return Preprocessing(side, *scale, *fit)


def _timm_source(name: str) -> str:
    if ":" in name or _imported("timm", name).is_model(name):
        return name
    if (files.expand(name) / "config.json").is_file():
        return f"local-dir:{files.expand(name)}"
    raise InputError(
        f"timm has no model {name!r}, and it is no folder with a config.json. See "
        "timm.list_models() for its names."
    )


def from_transformers(
    name: str,
    shape: Sequence[int] | None = None,
    classes: int = 1,
    tasks: int | None = None,
    *,
    pretrained: bool = True,
    **arguments: Any,
) -> Classifier:
    """A Hugging Face vision model, by its name or its folder. `arguments` change its config."""
    transformers = _imported("transformers", name)
    config = _configuration(name, arguments)
    usual = transformers_preprocessing(name)
    missing: list[str] = []
    if pretrained:
        settings = {"config": config, "dtype": torch.float32, "output_loading_info": True}
        model, report = _fetched(transformers.AutoModel, name, **settings)
        missing = sorted(report["missing_keys"])
    else:
        model = transformers.AutoModel.from_config(config)
    # A classifier's checkpoint has no weights for this layer, which would scramble the features.
    if hasattr(getattr(model, "pooler", None), "dense"):
        model.pooler = None
    if missing := [key for key in missing if key in model.state_dict()]:
        raise InputError(f"The weights of {name} lack {missing[0]}. Check the model's arguments.")
    vision = getattr(model, "vision_model", model)  # of a pair such as CLIP
    if "pixel_values" not in inspect.signature(vision.forward).parameters:
        raise InputError(f"{name} does not take images. Choose a vision model.")
    return _with_head(name, _Pooled(vision), shape, classes, tasks, usual, pretrained)


def causal_model(name: str, *, pretrained: bool = True, **arguments: Any) -> nn.Module:
    """A Hugging Face language model, as it comes. `arguments` change its config."""
    kind = _imported("transformers", name).AutoModelForCausalLM
    config = _configuration(name, arguments)
    if type(config) not in kind._model_mapping or "MaskedLM" in str(config.architectures):
        raise InputError(f"{name} does not predict the next token. Choose a causal language model.")
    if not pretrained:
        return kind.from_config(config, dtype=torch.float32)
    settings = {"config": config, "dtype": torch.float32, "output_loading_info": True}
    model, report = _fetched(kind, name, **settings)
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"The weights of {name} lack {missing[0]}. Check the model's arguments.")
    return model.train()


def with_lora(model: nn.Module, settings: dict[str, Any]) -> nn.Module:
    """`settings` are those of peft's LoraConfig. Only the adapters and any `Head` then train."""
    peft = _imported("peft", "with LoRA")
    try:
        adapted = peft.get_peft_model(model, peft.LoraConfig(**settings))
    except (TypeError, ValueError) as error:
        raise InputError(f"peft refuses model.lora ({error}). See its LoraConfig.") from None
    for head in (module for module in model.modules() if isinstance(module, Head)):
        head.requires_grad_(True)
    for layer in adapted.modules():
        if isinstance(layer, _BatchNorm) and not any(p.requires_grad for p in layer.parameters()):
            layer.eval()
    return adapted if hasattr(model, "save_pretrained") else model


def _configuration(name: str, arguments: dict[str, Any]) -> Any:
    kind = _imported("transformers", name).AutoConfig
    config, unknown = _fetched(kind, name, return_unused_kwargs=True, **arguments)
    if mistakes := sorted(unknown.keys() & arguments.keys()):
        raise InputError(
            f"{name} has no setting {mistakes[0]}. {suggestion(mistakes[0], config.to_dict())}"
        )
    return config


def transformers_preprocessing(name: str) -> Preprocessing:
    own = _fetched(_imported("transformers", name).AutoImageProcessor, name).to_dict()
    size = own["crop_size"] if own.get("do_center_crop") else own["size"]
    side = size.get("height") or size["shortest_edge"]
    resized = own["size"].get("height") or own["size"]["shortest_edge"]
    # ResNet's and ConvNeXt's have no crop size, and crop by a share below 384 pixels.
    share = own.get("crop_pct") if side == resized and side < 384 else None
    interpolation = Image.Resampling(own.get("resample", Image.Resampling.BILINEAR)).name.lower()
    fit = interpolation, share or side / resized
    if not own.get("do_normalize", True):
        return Preprocessing(side, (0, 0, 0), (1, 1, 1), *fit)
    return Preprocessing(side, tuple(own["image_mean"]), tuple(own["image_std"]), *fit)


def _fetched(kind: Any, name: str, **settings: Any) -> Any:
    folder = files.expand(name)
    try:
        return kind.from_pretrained(str(folder) if folder.is_dir() else name, **settings)
    except (OSError, RuntimeError, ValueError) as error:
        raise _no_weights(name, error) from None


PREPROCESSING: dict[str, Callable[..., Preprocessing]] = {
    "torchvision": lambda name, **_: torchvision_preprocessing(name),
    "timm": timm_preprocessing,
    "transformers": lambda name, **_: transformers_preprocessing(name),
}


class _AsRgb(nn.Module):
    """Lets a model for colour images take grey ones."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x.expand(-1, 3, -1, -1))


class _Pooled(nn.Module):
    """A Hugging Face model's pooled output, or else its class token."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        can_resize = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self.settings = {"interpolate_pos_encoding": True} if can_resize else {}

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        output = self.model(pixel_values=x.expand(-1, 3, -1, -1), **self.settings)
        pooled = output.get("pooler_output")
        return output.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)


def _with_head(
    name: str,
    backbone: nn.Module,
    shape: Sequence[int] | None,
    classes: int,
    tasks: int | None,
    usual: Preprocessing,
    pretrained: bool | None,
) -> Classifier:
    tried = tuple(shape or (3, usual.side, usual.side))
    try:
        with torch.no_grad():
            features = backbone.eval()(torch.zeros(1, *tried)).shape[1]
    except (AssertionError, RuntimeError, ValueError) as error:
        raise InputError(
            f"{name} cannot take images of shape {tried} ({error}). Resize them, with "
            "benchmark.image_size in a config. timm's ViTs take a size in model.args.img_size."
        ) from None
    model = Classifier(backbone.train(), Head(features, classes, tasks))
    model.is_pretrained = bool(pretrained)
    model.is_random_by_default = pretrained is None
    if shape is None or pretrained:
        model.preprocessing = usual if shape is None else replace(usual, resizes=False)
    return model


def _imported(library: str, name: str) -> Any:
    try:
        module = importlib.import_module(library)
    except ImportError:
        raise InputError(f"The model {name} needs {library}. Run: pip install {library}") from None
    if library == "transformers" and not sys.stderr.isatty():  # its bars would fill a job's log
        module.logging.disable_progress_bar()
    return module


def _bad_arguments(name: str, error: Exception) -> InputError:
    return InputError(f"{name} refuses its arguments ({error}). Check those in model.args.")


def _no_weights(name: str, error: Exception) -> InputError:
    return InputError(
        f"The pretrained weights of {name} cannot be loaded ({error}). Load the model once on a "
        "machine with internet that shares this cache, or set pretrained to false."
    )
