"""Runs Python on stand-in GPUs: torch's "cuda" device, computed on the CPU.

    python tests/standin/standin.py train.py
    STANDIN_GPUS=2 python tests/standin/standin.py -m pytest -m gpu

The processes that the program starts have them too, and so do the SLURM jobs that it submits.
docs/gpu-tests.md says how the stand-in works, and what it cannot show.
"""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

SITE = Path(__file__).resolve().with_name("site")


def variables(gpus: int, environment: Mapping[str, str] = os.environ) -> dict[str, str]:
    """The environment variables that give new Python processes this many stand-in GPUs."""
    path = os.pathsep.join(filter(None, [str(SITE), environment.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "STANDIN_GPUS": str(gpus)}


def main() -> None:
    gpus = os.environ.get("STANDIN_GPUS", "1")
    if gpus not in map(str, range(1, 17)):
        sys.exit(f"STANDIN_GPUS is {gpus!r}. Set it to a number from 1 to 16.")
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | variables(int(gpus)))


if __name__ == "__main__":
    main()
