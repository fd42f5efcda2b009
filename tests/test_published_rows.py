import json
import runpy
from pathlib import Path
from statistics import fmean, stdev
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from cltoolkit.experiment.build import build_strategy
from cltoolkit.experiment.config import load_config
from tests.data.layouts import write_idx
from tests.strategies.test_closed_forms import gradient_of, steps_of

PROJECT = Path(__file__).parents[1]
CONFIGS = PROJECT / "benchmarks" / "published"
command = SimpleNamespace(**runpy.run_path(str(CONFIGS / "run.py")))


def table_of(text):
    return [line.strip("| ").split(" | ") for line in text.splitlines() if line.startswith("| ")]


@pytest.fixture
def run(tmp_path, capsys):
    """Runs the command on tiny IDX files, and returns its table without the two top lines."""
    mnist = write_idx(tmp_path / "mnist", train=100)

    def run(*arguments):
        command.main([*arguments, "--mnist", str(mnist), "--output", str(tmp_path / "runs")])
        return table_of(capsys.readouterr().out)[2:]

    return run


def test_every_row_has_a_config_that_loads_and_every_config_a_row():
    paths = {f"{path.parent.name}/{path.stem}": path for path in CONFIGS.glob("*/*.toml")}
    assert paths.keys() == command.PUBLISHED.keys()
    for path in paths.values():
        build_strategy(load_config(path).strategy, "strategy")


def test_the_table_holds_the_runs_figures_and_finished_runs_are_kept(run, tmp_path):
    [[row, ours, seeds, theirs, _, matches]] = run("buzzega/er", "--seeds", "2")
    paths = sorted((tmp_path / "runs" / "buzzega" / "er").glob("*/results.json"))
    accuracies = [100 * json.loads(path.read_text())["final_accuracy"] for path in paths]
    assert ours == f"{fmean(accuracies):.2f} ± {stdev(accuracies):.2f}"
    assert (row, seeds, theirs, matches) == ("buzzega/er", "2", "86.12 ± 1.89", "no")

    written = [path.stat().st_mtime_ns for path in paths]
    assert run("buzzega/er", "--seeds", "2")[0][1] == ours
    assert [path.stat().st_mtime_ns for path in paths] == written


def test_tuning_tries_each_strength_on_held_out_training_data(run, tmp_path):
    small = ("model.hidden=[8]", "train.epochs=1", "strategy.fisher_samples=2")
    [[_, *figures, best]] = run("hsu-task", "--tune", "--seeds=1", *(f"--set={s}" for s in small))
    configs = [load_config(path) for path in (tmp_path / "runs").rglob("config.toml")]
    assert sorted(config.strategy.strength for config in configs) == list(command.STRENGTHS)
    assert all(config.benchmark.validation_as_test for config in configs)
    assert figures[command.STRENGTHS.index(int(best.replace(",", "")))] == max(figures, key=float)


@pytest.mark.parametrize(
    ("row", "matching", "missing"),
    [
        ("buzzega/sgd", (17.7, 21.5), (17.5, 21.7)),  # no deviation: two points
        ("hsu-class/joint", (95.6, 99.5), (95.5, 99.6)),  # a small one: two points
        ("buzzega/agem", (35.0, 58.3), (34.9, 58.4)),  # two deviations
        ("avalanche/replay", (77.7, 99.0), (77.5,)),  # only falling short misses
    ],
)
def test_a_match_is_within_two_points_or_two_deviations(row, matching, missing):
    assert {command.verdict(row, ours) for ours in matching} == {"yes"}
    assert {command.verdict(row, ours) for ours in missing} == {"no"}


def test_rows_are_picked_by_name_folder_or_method():
    rows = ["a/x", "a/y", "b/x", "b/y"]
    assert command.pick([], rows) == rows
    assert command.pick(["a", "b/y"], rows) == ["a/x", "a/y", "b/y"]
    assert command.pick(["x"], rows) == ["a/x", "b/x"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["buzega"], "Did you mean buzzega?"), (["--seeds=0"], "--seeds is 0")],
)
def test_a_bad_argument_is_refused_before_any_run(run, tmp_path, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        run(*arguments)
    assert message in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(("name", "divisor"), [("lwf", 1), ("averaged_lwf:AveragedLwF", 6)])
def test_the_lwf_rows_have_van_de_ven_and_tolias_loss(name, divisor):
    config = load_config(CONFIGS / "hsu-class" / "lwf.toml", [f"strategy.name={name}"])
    trace, _ = steps_of(build_strategy(config.strategy, "strategy"), experiences=3)
    third = [entry[1:] for entry in trace if entry[0] == 2]
    teacher = third[0][1]
    for step, model, applied in third:
        logits, old = model(step.x), (teacher(step.x)[:, :4] / 2).softmax(1).detach()
        current = functional.cross_entropy(logits, step.y)
        replay = 4 * functional.cross_entropy(logits[:, :6] / 2, functional.pad(old, (0, 2)))
        loss = current / 3 + (1 - 1 / 3) * replay / divisor
        torch.testing.assert_close(applied / 3, gradient_of(model, loss))
