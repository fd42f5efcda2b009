"""Which samples make up each batch, and which rank loads them."""

from cltoolkit.sampling.sampler import DistributedGroupSampler

__all__ = ["DistributedGroupSampler"]
