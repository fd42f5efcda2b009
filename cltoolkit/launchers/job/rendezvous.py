"""Where the ranks of a submitted job meet: on rank 0's node, at a port that is free there.

Only rank 0 knows both. From SLURM 26.05 it need not be on the first node of the job.
"""

import os
import random
import socket
import time

from cltoolkit.base import ranks
from cltoolkit.base.errors import InputError
from cltoolkit.launchers.records import Job

_TIMEOUT = 600  # seconds


def agree(job: Job, restart: int, own_host: str) -> dict[str, str]:
    """MASTER_ADDR and MASTER_PORT. One that a set-up line has exported stays."""
    if os.environ["RANK"] == "0":
        host = os.environ.get("MASTER_ADDR") or own_host
        job.note_address(restart, f"{host}:{os.environ.get('MASTER_PORT') or _free_port()}")
    began = time.monotonic()
    while (address := job.address(restart)) is None:
        waited = time.monotonic() - began
        if waited > _TIMEOUT:
            raise InputError(
                f"Rank 0 has left no address in {job.folder} after {_TIMEOUT} s. Choose an output "
                "on a filesystem that all nodes share."
            )
        time.sleep(min(0.02 + waited / 30, 2))
    host, _, port = address.rpartition(":")
    return {"MASTER_ADDR": host, "MASTER_PORT": port}


def _free_port() -> int:
    for port in random.SystemRandom().sample(ranks.PORTS, len(ranks.PORTS)):
        try:
            socket.create_server(("", port)).close()
        except OSError:
            continue
        return port
    raise InputError("No port is free for the ranks to meet at. Export MASTER_PORT in `setup`.")
