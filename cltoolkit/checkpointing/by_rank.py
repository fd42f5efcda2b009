"""State that differs between ranks, such as BatchNorm's statistics. Only that is kept per rank."""

from typing import Any

from cltoolkit import distributed
from cltoolkit.base.errors import InputError
from cltoolkit.checkpointing import single, values
from cltoolkit.parallel import sharded

Sections = list[dict[str, Any]]


def differences(sections: Sections) -> list[Sections]:
    """On rank 0, each rank's entries that are not the same on all. All ranks call this."""
    if not distributed.has_peers():
        return []
    own = {
        (number, key): values.digest(value)
        for number, section in enumerate(sections)
        for key, value in section.items()
    }
    first = distributed.on_first(lambda: own)
    unlike = [place for place, digest in own.items() if first.get(place) != digest]
    differing = {place for places in distributed.gather(unlike) for place in places}
    if not differing:
        return []
    chosen = [
        {key: value for key, value in section.items() if (number, key) in differing}
        for number, section in enumerate(sections)
    ]
    _refuse_shards(chosen)
    gathered = distributed.gather_on_first(single.to_bytes(chosen))
    return [single.from_bytes(data) for data in gathered]


def _refuse_shards(differing: Sections) -> None:
    for section in differing:
        for key, value in section.items():
            if any(map(sharded.is_shard, values.leaves(value))):
                raise InputError(
                    f"The attribute {key.rpartition('.')[2]} holds sharded tensors, and differs "
                    "between the ranks, so it cannot be saved. Fill it in the same order on all, "
                    "never in that of a set, and keep a rank's own values in another attribute."
                )


def own_entries(saved: list[Sections], sections: int, shared_by_design: int) -> Sections:
    """This rank's, or none on another number of ranks.

    The first `shared_by_design` sections have a value for all ranks, so their loss is no news.
    """
    if len(saved) == distributed.world_size():
        return saved[distributed.rank()]
    lost = [key for rank in saved[:1] for part in rank[shared_by_design:] for key in part]
    if lost:
        raise InputError(
            f"The attribute {lost[0].partition('.')[2]} differs between the {len(saved)} ranks "
            f"that saved this run, so {distributed.world_size()} cannot go on from it. Resume on "
            f"{len(saved)}. For any number, keep in it what all ranks share, as from rows.gathered."
        )
    return [{} for _ in range(sections)]
