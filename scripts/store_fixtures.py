"""Stores this checkout's runs as the fixtures of a format. Run it once for each new format.

python -m scripts.store_fixtures tests/fixtures/runs-vN
"""

import contextlib
import sys
import tarfile
import tempfile
from pathlib import Path

from cltoolkit import Interrupted
from cltoolkit.experiment.build import build
from cltoolkit.experiment.config import load_config
from tests.stored import RUNS
from tests.toys import signal_at

STOPPED_AT = 13


def store_config_runs(folder: Path) -> None:
    """Format 1's config, trained to its end, and stopped on the way."""
    folder.mkdir(exist_ok=True)
    first = (folder.parent / "runs-v1/finished/config.toml").absolute()
    with contextlib.chdir(folder):  # so that the stored config names no path of this machine
        for name, loggers in {"finished": [], "stopped": [signal_at(STOPPED_AT)]}.items():
            config = load_config(first, [f"output={name}"])
            trainer, benchmark = build(config)
            trainer._loggers = loggers
            with contextlib.suppress(Interrupted):
                trainer.fit(benchmark)
            Path(name, ".lock").unlink()


def store_runs(folder: Path) -> None:
    """A stopped and a finished folder of each run, in one archive."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        tarfile.open(folder / "each.tar.xz", "w:xz") as archive,
        contextlib.chdir(scratch),  # the index of shards holds the path that it was written to
    ):
        for name, run in RUNS.items():
            run(Path(name, "stopped"), stop=True)
            run(Path(name, "finished"))
            archive.add(name)


if __name__ == "__main__":
    store_config_runs(Path(sys.argv[1]))
    store_runs(Path(sys.argv[1]))
