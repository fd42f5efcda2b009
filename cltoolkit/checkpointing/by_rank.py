"""Save state that differs between ranks, such as BatchNorm's statistics, once for each rank."""

from typing import Any

from cltoolkit import distributed
from cltoolkit.base.errors import InputError
from cltoolkit.checkpointing import serialization, values
from cltoolkit.parallel import sharded

Entries = dict[str, Any]


def differing(entries: Entries) -> list[Entries]:
    """Return, on rank 0, each rank's entries that are not the same on all. All ranks call this."""
    if not distributed.has_peers():
        return []
    own = {key: values.digest(value) for key, value in entries.items()}
    first = distributed.run_on_rank0(lambda: own)
    unlike = [key for key, digest in own.items() if first.get(key) != digest]
    keys = {key for of_rank in distributed.gather(unlike) for key in of_rank}
    if not keys:
        return []
    chosen = {key: value for key, value in entries.items() if key in keys}
    _refuse_shards(chosen)
    gathered = distributed.gather_on_rank0(serialization.to_bytes(chosen))
    return [serialization.from_bytes(data) for data in gathered]


def _refuse_shards(entries: Entries) -> None:
    for key, value in entries.items():
        if any(map(sharded.is_shard, values.leaves(value))):
            raise InputError(
                f"The attribute {key.rpartition('.')[2]} holds sharded tensors, and differs "
                "between the ranks, so it cannot be saved. Fill it in the same order on all, "
                "never in that of a set, and keep a rank's own values in another attribute."
            )


def own(saved: list[Entries]) -> Entries:
    """Return this rank's entries, or none on another number of ranks."""
    return saved[distributed.rank()] if len(saved) == distributed.world_size() else {}
