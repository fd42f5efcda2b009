"""The tables, and their spelling as CSV, LaTeX and Markdown. Users' text stays text in each."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import starmap
from typing import Any

from cltoolkit.reporting.groups import Group, printed, short_names, shown
from cltoolkit.reporting.runs import Run


@dataclass(frozen=True)
class Figure:
    key: str  # in a run's results
    heading: str
    scale: float = 100
    spec: str = ".2f"


ACCURACY = (
    Figure("final_accuracy", "Final"),
    Figure("average_accuracy", "Average"),
    Figure("anytime_accuracy", "Anytime"),
    Figure("forgetting", "Forgetting"),
    Figure("backward_transfer", "BWT"),
    Figure("forward_transfer", "FWT"),
)
SPEED = (
    Figure("images_per_second", "Images/s", 1, ",.0f"),
    Figure("data_wait_share", "Data wait (%)", 100, ".1f"),
    Figure("train_seconds", "Training (s)", 1, ",.1f"),
)
_FIGURES = [figure.key for figure in (*ACCURACY, *SPEED)]
_RUN_FIELDS = (*_FIGURES, "experiences", "steps", "world_size", "backend")
ACCURACY_CAPTION = "Accuracy, forgetting and transfer in %: mean ± standard deviation over seeds."


@dataclass(frozen=True)
class Table:
    headings: list[str]
    rows: list[list[str]]
    text_columns: int  # these come first, and hold users' text. The rest hold our numbers.


def summary(groups: Sequence[Group], figures: Sequence[Figure]) -> Table:
    """A row for each group, without the figures that no run has measured."""
    figures = [figure for figure in figures if any(group.values(figure.key) for group in groups)]
    names = list(short_names(groups[0].settings).values()) if groups else []
    rows = []
    for group in groups:
        done, planned = len(group.finished), len(group.runs)
        seeds = str(done) if done == planned else f"{done} of {planned}"
        cells = [_cell(group, figure) for figure in figures]
        rows.append([*starmap(printed, group.settings.items()), seeds, *cells])
    return Table([*map(shown, names), "Seeds", *(f.heading for f in figures)], rows, len(names))


def _cell(group: Group, figure: Figure) -> str:
    numbers = (value for value in group.spread(figure.key) if value is not None)
    return " ± ".join(format(figure.scale * value, f"z{figure.spec}") for value in numbers) or "-"


def summary_csv(groups: Sequence[Group]) -> str:
    spreads = [f"{key}_{part}" for key in _FIGURES for part in ("mean", "std")]
    rows = [[*(groups[0].settings if groups else ()), "runs", "finished", *spreads]]
    for group in groups:
        numbers = [value for key in _FIGURES for value in group.spread(key)]
        rows.append([*group.settings.values(), len(group.runs), len(group.finished), *numbers])
    return _csv(rows)


def runs_csv(runs: Sequence[Run], groups: Sequence[Group]) -> str:
    keys = [key for key in groups[0].settings if key not in _RUN_FIELDS] if groups else []
    rows: list[list[Any]] = [["folder", "state", "seed", *keys, *_RUN_FIELDS, "reason"]]
    for run in runs:
        cells = *map(run.settings.get, keys), *map(run.results.get, _RUN_FIELDS)
        rows.append([run.name, run.state, run.seed, *cells, run.reason])
    return _csv(rows)


def _csv(rows: Iterable[Sequence[Any]]) -> str:
    def cell(value: Any) -> Any:
        if value is None or type(value) in (int, float):
            return value
        # Spreadsheets run text that starts like a formula. Some split it at semicolons, too.
        return re.sub(r"(^|;)(?=[\s\"]*[=+\-@])", r"\1'", shown(value))

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(cell, row) for row in rows)
    return text.getvalue()


_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*-"}  # after \\ or in ligatures
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "'": r"\textquotesingle{}",
        '"': r"\texttt{\char34}",
    }
)


def latex(table: Table, notes: Sequence[str]) -> str:
    def text(cell: str) -> str:
        return re.sub(r"(?<=\w)\{-\}(?=\w)", "-", cell.translate(_LATEX))

    def number(cell: str) -> str:
        if cell == "-" or " of " in cell:
            return cell.replace("-", "--")
        return "$" + cell.replace("±", r"\pm") + "$"

    def line(cells: Iterable[str]) -> str:
        return " & ".join(cells) + r" \\"

    texts = table.text_columns
    lines = [
        *(f"% {note}" for note in (ACCURACY_CAPTION, r"It needs \usepackage{booktabs}.", *notes)),
        rf"\begin{{tabular}}{{{'l' * texts}{'r' * (len(table.headings) - texts)}}}",
        r"\toprule",
        line(map(text, table.headings)),
        r"\midrule",
        *(line([*map(text, row[:texts]), *map(number, row[texts:])]) for row in table.rows),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def markdown(table: Table, notes: Sequence[str]) -> str:
    def text(cell: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|~$&#@]|:(?=\S)|(?<=www)\.)", r"\\\1", cell)

    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    rules = [":--" if n < table.text_columns else "--:" for n in range(len(table.headings))]
    lines = [ACCURACY_CAPTION, "", line(map(text, table.headings)), line(rules)]
    lines += [line(map(text, row)) for row in table.rows]
    if notes:
        lines += ["", *(f"- Note: {text(note)}" for note in notes)]
    return "\n".join(lines) + "\n"
