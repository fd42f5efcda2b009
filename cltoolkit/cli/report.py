"""`cltoolkit report`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from cltoolkit.reporting.tables import Table


def report(
    folder: Annotated[Path, typer.Argument(help="A run folder, or a folder of runs.")],
    output: Annotated[
        Path | None,
        typer.Option(help="Where to write the files.  [default: FOLDER/report]", metavar="FOLDER"),
    ] = None,
) -> None:
    """Summarise a run or a sweep over its seeds, as tables, plots and one HTML page."""
    from cltoolkit.reporting import read_report, write_report
    from cltoolkit.reporting.tables import ACCURACY_CAPTION

    found = read_report(folder)
    if found.groups:
        typer.echo(f"{ACCURACY_CAPTION}\n")
        _print_table(found.table)
    for note in found.notes:
        print(f"warning: {note}", file=sys.stderr)
    typer.echo(f"Tables and plots are beside the page: {write_report(found, output)}")


def _print_table(table: "Table") -> None:
    """In full, whatever the terminal's width: a cut value could pass for another."""
    from rich.cells import cell_len

    rows = [table.headings, *table.rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = []
        for number, (cell, width) in enumerate(zip(row, widths, strict=True)):
            gap = " " * (width - cell_len(cell))
            cells.append(cell + gap if number < table.text_columns else gap + cell)
        typer.echo("   ".join(cells))
    typer.echo()
