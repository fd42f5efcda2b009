"""`cltoolkit doctor --cluster`: a short job that tries every GPU and an all-reduce."""

import os
import shutil
import socket
import uuid
from pathlib import Path
from typing import Any

from cltoolkit.base import files
from cltoolkit.base.errors import InputError
from cltoolkit.launchers.profile import Profile, load_profile, with_variables
from cltoolkit.launchers.submission import submit

_MINUTES = 10


def check_cluster(profile_path: str | os.PathLike[str]) -> list[str]:
    """Run the check with the profile's resources, and return the lines of its report."""
    profile = load_profile(profile_path)
    cache = profile.cache_dir and with_variables("cache_dir", profile.cache_dir)
    # Jobs must see the cache folder, so this tries that too.
    folder = files.cache_folder(cache) / "cluster-checks" / uuid.uuid4().hex[:8]
    short = {"time_minutes": min(profile.time_minutes, _MINUTES), "signal_seconds": 1}
    settings: dict[str, Any] = profile.model_dump(exclude_none=True) | short | {"max_restarts": 0}
    settings["sbatch"].pop("time-min", None)  # SLURM refuses one above the time limit
    settings["pack"] = {}
    submission = submit(_probe, cluster=settings, output=folder)
    try:
        [ranks] = submission.results()
    except KeyboardInterrupt:
        submission.cancel()
        raise
    shutil.rmtree(folder, ignore_errors=True)
    lines = [f"Node {rank['tuning']}" for rank in ranks[:: profile.local_ranks]]
    lines += [f"Rank {n} on {rank['host']}: {rank['device']}" for n, rank in enumerate(ranks)]
    if problems := _problems(ranks, profile):
        raise InputError("\n".join([*problems, *lines]))
    return [*lines, f"An all-reduce over {len(ranks)} ranks ({ranks[0]['backend']}) is correct."]


def _problems(ranks: list[dict[str, Any]], profile: Profile) -> list[str]:
    problems = []
    for first in range(0, len(ranks), profile.local_ranks):
        node = ranks[first : first + profile.local_ranks]
        found = len({card for rank in node for card in rank["cards"]})
        if found < profile.gpus_per_node:
            problems.append(
                f"gpus_per_node is {profile.gpus_per_node}, but torch finds {found} on "
                f"{node[0]['host']}. Check the driver, torch's CUDA build and the set-up lines."
            )
    return problems


def _probe(_: Path) -> list[dict[str, Any]]:
    """Each rank's findings. A GPU or a link that fails raises, which names the rank and host."""
    import torch
    import torch.distributed as dist

    from cltoolkit import distributed
    from cltoolkit.base.options import LoaderOptions
    from cltoolkit.loading import node, tuning

    device = distributed.pick_device()
    world = distributed.world_size()
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    share = gpus[distributed.local_rank() :: distributed.local_world_size()]
    for tried in {device, *share}:  # with fewer ranks than GPUs, a rank tries several
        ones = torch.ones(256, 256, device=tried)
        if not (ones @ ones).eq(256).all():
            raise RuntimeError(f"{tried} multiplies matrices wrongly.")
    values = torch.full((2**20,), distributed.rank() + 1.0, device=device)
    if not distributed.all_reduce_sum(values).eq(world * (world + 1) / 2).all():
        raise RuntimeError("The all-reduce gives a wrong sum.")
    name = f"{device}, {torch.cuda.get_device_name(device)}" if gpus else "cpu"
    return distributed.gather(
        {
            "host": socket.gethostname(),
            "device": name,
            "cards": [str(torch.cuda.get_device_properties(gpu).uuid) for gpu in gpus],
            "backend": str(dist.get_backend()),
            "tuning": tuning.tune(node.inspect(), LoaderOptions(), device).describe(),
        }
    )
