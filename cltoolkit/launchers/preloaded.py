"""What the fork server of `on_ranks` loads once, so that no rank has to."""

from cltoolkit.base.startup import heavy_imports

with heavy_imports():
    import torch._dynamo  # noqa: F401 (optimizers import it)
    import torchvision.transforms.v2  # noqa: F401

    import cltoolkit.training  # noqa: F401
    from cltoolkit.sampling.permutation import shuffled

    shuffled(1, 0, 1)  # numba sets itself up at the first call of a kernel
