"""From a folder of runs to a folder of tables and plots."""

import os
from dataclasses import dataclass
from pathlib import Path

from cltoolkit.base import files
from cltoolkit.base.errors import InputError
from cltoolkit.reporting import page, plots, tables
from cltoolkit.reporting.groups import Group, group_runs, seed_notes, shared_settings, shown
from cltoolkit.reporting.runs import Run, read_runs

PAGE = "report.html"


@dataclass(frozen=True)
class Report:
    folder: Path
    runs: list[Run]
    groups: list[Group]
    notes: list[str]  # on all that the means leave out, or count twice

    @property
    def table(self) -> tables.Table:
        return tables.summary(self.groups, tables.ACCURACY)


def read_report(folder: str | os.PathLike[str]) -> Report:
    folder = files.expand(folder)
    runs = read_runs(folder)
    groups = group_runs(runs)
    notes = [f"{run.state}: {run.name}: {run.reason}" for run in runs if run.state != "finished"]
    for group in groups:
        if len(lengths := sorted(set(group.values("experiences")))) > 1:
            notes.append(f"{group.label}: its runs have {lengths[0]} to {lengths[-1]} experiences.")
    return Report(folder, runs, groups, [shown(note) for note in (*notes, *seed_notes(groups))])


def write_report(report: Report, output: str | os.PathLike[str] | None = None) -> Path:
    """Write all files to `output`, or else to report/ in the folder. Returns the page's path."""
    output = report.folder / "report" if output is None else files.expand(output)
    runs, groups, notes = report.runs, report.groups, report.notes
    try:
        output.mkdir(parents=True, exist_ok=True)
        files.write_text(output / "summary.csv", tables.summary_csv(groups))
        files.write_text(output / "runs.csv", tables.runs_csv(runs, groups))
        files.write_text(output / "summary.tex", tables.latex(report.table, notes))
        files.write_text(output / "summary.md", tables.markdown(report.table, notes))
        drawn = plots.draw(groups)
        for name in plots.PLOTS:  # or a report without plots would stand beside older ones
            for suffix in ("png", "pdf"):
                (output / f"{name}.{suffix}").unlink(missing_ok=True)
        for plot in drawn:
            (output / f"{plot.name}.png").write_bytes(plot.png)
            (output / f"{plot.name}.pdf").write_bytes(plot.pdf)
        title, shared = shown(report.folder.resolve().name), shared_settings(runs)
        files.write_text(output / PAGE, page.page(title, runs, groups, notes, shared, drawn))
    except OSError as error:
        raise InputError(
            f"{output} cannot be written: {error.strerror}. Choose another folder with --output."
        ) from None
    return output / PAGE
