"""Run folders with chosen figures. `test_real_runs.py` checks the reader on the trainer's own."""

import json

import tomli_w

from cltoolkit.base import run_files
from cltoolkit.training.eval.results import summarise

MATRIX = [[0.9], [0.7, 0.8], [0.5, 0.6, 0.9]]
CONFIG = {"benchmark.scenario": "class-incremental", "strategy.name": "replay", "seed": 0}


def speed_row(step, rate, wait=0.1, step_seconds=0.01, attempt=1):
    figures = {"images_per_second": rate, "data_wait_share": wait, "step_seconds": step_seconds}
    return {"step": step, "attempt": attempt} | {f"throughput/{k}": v for k, v in figures.items()}


def write_run(folder, settings=None, matrix=MATRIX, rows=None, **results):
    """A finished run, or with `matrix=None` an unfinished one."""
    folder.mkdir(parents=True)
    config = {"output": "somewhere " + ascii(str(folder))}
    for key, value in (CONFIG | (settings or {})).items():
        *tables, last = key.split(".")
        table = config
        for name in tables:
            table = table.setdefault(name, {})
        table[last] = value
    (folder / run_files.CONFIG).write_text(tomli_w.dumps(config), encoding="utf-8")
    (folder / run_files.RUN).write_text(json.dumps({"format": 1, "settings": {}}))
    rows = [speed_row(50, 1000), speed_row(100, 1000)] if rows is None else rows
    (folder / run_files.METRICS).write_text("".join(json.dumps(row) + "\n" for row in rows))
    if matrix is not None:
        seen = [len(row) for row in matrix]
        figures = summarise(matrix, seen) | {
            "accuracy_matrix": matrix,
            "evaluated_after": list(range(len(matrix))),
            "seen": seen,
            "experiences": len(matrix),
            "steps": max((row["step"] for row in rows), default=0),
            "train_seconds": 1.0,
            "world_size": 1,
        }
        (folder / run_files.RESULTS).write_text(json.dumps(figures | results))
    return folder
