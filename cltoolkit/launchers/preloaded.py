"""What the fork server of `on_ranks` loads once, so that no rank has to.

Nothing here may start a thread or touch CUDA, since neither survives a fork.
"""

from cltoolkit.base.startup import heavy_imports

with heavy_imports():
    import numpy as np
    import torch._dynamo  # noqa: F401 (optimizers import it)
    import torchvision.transforms.v2  # noqa: F401

    import cltoolkit.training  # noqa: F401
    from cltoolkit.augment import planning
    from cltoolkit.augment.pipelines import Pipelines
    from cltoolkit.augment.rendering import render_table
    from cltoolkit.base.options import Section
    from cltoolkit.data.images.records import ImageRecord
    from cltoolkit.memory.slots import Slots
    from cltoolkit.sampling import DistributedGroupSampler
    from cltoolkit.sampling.permutation import shuffled


def _load_usual_kernels() -> None:
    """numba loads a kernel at its first call, so each gets one sample here."""
    zero = np.zeros(1, np.int64)
    shuffled(1, 0, 1)
    DistributedGroupSampler([1], 1, num_replicas=1, rank=0).plan(0).draw(0, 1, 0, 1)
    Slots.empty(1, balanced=True).offer(0, positions=zero, labels=zero)
    records = np.array([ImageRecord.raw(np.zeros((1, 1, 1), np.uint8)).record()])
    table = planning.plan(records, keys=zero, groups=zero, pipelines=Pipelines(None)).table
    render_table(table[:0])  # with no row, it needs no batch to write to


with heavy_imports():
    _load_usual_kernels()
    for section in Section.__subclasses__():
        section.model_rebuild()  # pydantic would do so at its first use
