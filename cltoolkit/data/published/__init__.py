"""Read datasets in the layouts that their authors publish. Each reader returns (train, test)."""

from cltoolkit.data.published.cifar import cifar10, cifar100
from cltoolkit.data.published.core50_lists import core50
from cltoolkit.data.published.cub import cub200
from cltoolkit.data.published.domainnet_lists import domainnet, domainnet_by_domain
from cltoolkit.data.published.idx import fashion_mnist, fashion_mnist_sample, mnist
from cltoolkit.data.published.imagenet_renditions import imagenet_r
from cltoolkit.data.published.imagenets import imagenet, tiny_imagenet
from cltoolkit.data.published.splits import folder_splits, list_splits

__all__ = [
    "cifar10",
    "cifar100",
    "core50",
    "cub200",
    "domainnet",
    "domainnet_by_domain",
    "fashion_mnist",
    "fashion_mnist_sample",
    "folder_splits",
    "imagenet",
    "imagenet_r",
    "list_splits",
    "mnist",
    "tiny_imagenet",
]
