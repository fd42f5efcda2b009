"""The command line: parsing and printing only. Commands import their work when they run."""

import contextlib
import os
import sys
from typing import NoReturn

import typer

from cltoolkit.base.errors import InputError
from cltoolkit.cli import cluster, node, report, train

app = typer.Typer(
    help="Continual learning on multi-GPU clusters.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    *(train.train, cluster.submit, cluster.status, cluster.cancel, report.report),
    *(node.pack, node.bench, node.doctor),
):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="cltoolkit")
    except InputError as error:
        shared = os.environ.get("CLTOOLKIT_ERROR_FILE") if "RANK" in os.environ else None
        if shared is None:
            _fail(str(error))
        with contextlib.suppress(FileExistsError), open(shared, "x", encoding="utf-8") as file:
            file.write(str(error))
        _fail(None)
    except RuntimeError as error:
        if "RANK" not in os.environ or "by peer" not in str(error):
            raise
        quiet = "CLTOOLKIT_ERROR_FILE" in os.environ
        _fail(None if quiet else f"Rank {os.environ['RANK']} stops, since another rank has ended.")


def _fail(message: str | None) -> NoReturn:
    if message is not None:
        sys.stderr.write(f"error: {message}\n")
    if "RANK" in os.environ and "torch.distributed" in sys.modules:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # leaving the process group in good order would wait for the other ranks
    sys.exit(1)
