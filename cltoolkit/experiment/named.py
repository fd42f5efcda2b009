"""The datasets and benchmarks that a config can name, with their usual settings."""

from typing import Any, NamedTuple

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class Usual(NamedTuple):
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    augment: tuple[str, ...] = ()
    image_size: int | None = None
    needs_root: bool = True


_FASHION = Usual((0.286,), (0.353,), needs_root=False)
_PHOTOS = Usual(augment=("resized-crop", "flip"), image_size=224)
# A mirror would change the label of a digit, a word or a sign.
OWN_IMAGES = Usual(augment=("resized-crop",), image_size=224)
_CROP_AND_FLIP = ("crop", "flip")
OWN_LAYOUTS = ("image-folder", "file-list", "beton", "tar", "parquet", "store")
CORE50 = ("core50-nc", "core50-ni", "core50-nicv2-79", "core50-nicv2-196", "core50-nicv2-391")

DATASETS = {
    "fashion-mnist-sample": _FASHION,
    "fashion-mnist": _FASHION,
    "mnist": Usual((0.1307,), (0.3081,), needs_root=False),
    "cifar10": Usual(
        (0.4914, 0.4822, 0.4465), (0.247, 0.2435, 0.2616), _CROP_AND_FLIP, None, False
    ),
    "cifar100": Usual(
        (0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762), _CROP_AND_FLIP, None, False
    ),
    "tiny-imagenet": Usual(augment=_CROP_AND_FLIP),
    "imagenet100": _PHOTOS,
    "imagenet": _PHOTOS,
    "imagenet-r": _PHOTOS,
    "cub200": _PHOTOS,
    "domainnet": _PHOTOS,
    "domainnet-domains": _PHOTOS,
    **dict.fromkeys(OWN_LAYOUTS, OWN_IMAGES),
    "file-list": OWN_IMAGES._replace(needs_root=False),
    **dict.fromkeys(CORE50, Usual(augment=("flip",))),
}

BENCHMARKS: dict[str, dict[str, Any]] = {
    "split-mnist": {"dataset": "mnist", "experiences": 5},
    "permuted-mnist": {"dataset": "mnist", "scenario": "permuted", "experiences": 20},
    "rotated-mnist": {"dataset": "mnist", "scenario": "rotated", "experiences": 20},
    "split-fashion-mnist": {"dataset": "fashion-mnist", "experiences": 5},
    "split-cifar10": {"dataset": "cifar10", "experiences": 5},
    "split-cifar100": {"dataset": "cifar100", "experiences": 10},
    "split-tiny-imagenet": {"dataset": "tiny-imagenet", "experiences": 10},
    "split-imagenet100": {"dataset": "imagenet100", "experiences": 10},
    "split-imagenet": {"dataset": "imagenet", "experiences": 10},
    "split-imagenet-r": {"dataset": "imagenet-r", "experiences": 10},
    "split-cub200": {"dataset": "cub200", "experiences": 10},
    "split-domainnet": {"dataset": "domainnet", "experiences": 5},
    "domainnet-domains": {"dataset": "domainnet-domains"},
    **{name: {"dataset": name} for name in CORE50},
}

# Each config name's module in cltoolkit.strategies, and its class there.
STRATEGIES = {
    "naive": "baselines:Naive",
    "joint": "baselines:Joint",
    "cumulative": "baselines:Cumulative",
    "replay": "replay:Replay",
    "mix": "mix:Mix",
    "der": "der:DER",
    "derpp": "der:DERpp",
    "er-ace": "er_ace:ERACE",
    "gdumb": "gdumb:GDumb",
    "icarl": "icarl:ICaRL",
    "agem": "agem:AGEM",
    "ewc": "ewc:EWC",
    "online-ewc": "ewc:OnlineEWC",
    "si": "si:SI",
    "lwf": "lwf:LwF",
    "ncm": "ncm:NCM",
    "bic": "bic:BiC",
    "wa": "wa:WA",
    "lucir": "lucir:LUCIR",
    "dynamic-er": "dynamic_er:DynamicER",
    "mir": "mir:MIR",
    "scr": "scr:SCR",
    "gem": "gem:GEM",
    "mas": "mas:MAS",
    "slda": "slda:SLDA",
    "ranpac": "ranpac:RanPAC",
    "fecam": "fecam:FeCAM",
    "l2p": "l2p:L2P",
    "dualprompt": "dualprompt:DualPrompt",
    "coda-prompt": "coda_prompt:CODAPrompt",
    "inflora": "inflora:InfLoRA",
}
OBJECTIVES = {
    "classification": "Classification",
    "regression": "Regression",
    "language-model": "LanguageModel",
}
MODELS = ("mlp", "cnn", "resnet18", "resnet32")
MODEL_LIBRARIES = ("torchvision/", "timm/", "transformers/")
