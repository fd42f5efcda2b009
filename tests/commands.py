"""Runs commands as a user does."""

import subprocess
import sys

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
CLTOOLKIT = [sys.executable, "-m", "cltoolkit"]


def run(*command, status=0, **settings):
    """What the command printed."""
    done = subprocess.run(
        [str(word) for word in command],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **settings,
    )
    assert done.returncode == status, done.stdout
    return done.stdout


def in_process(*words):
    """What `cltoolkit WORDS` printed, without the cost of a new process. InputError is raised."""
    from typer.testing import CliRunner

    from cltoolkit.cli import app

    result = CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output
