"""docs/tutorial.md, from top to bottom, on a real cluster."""

import re
from pathlib import Path

import pytest
import torch

from tests import commands, wandb_file
from tests.launchers.experiment import ROOT

BLOCKS = re.findall(
    r"^```(\w+)\n(.*?)^```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL | re.MULTILINE
)


# Speeds, times and ids of jobs, and the step at which the kill happens to come.
CHANCE = r"[\d,]+(?= images/s)|[\d,]+(?= +[\d.]+%$)|[\d.]+ s,|\d{7}(_\d)?|(?<=from step )\d+"
NUMBER = r"-?\d+(?:\.\d+)?"
POINTS = 2  # by which another CPU's rounding may move a percentage


def words_and_figures(line):
    line = re.sub(r"\*|\\mathbf|[{}]", "", re.sub(CHANCE, "", line.rstrip()))
    return re.sub(NUMBER, "#", line).split(), re.findall(NUMBER, line)


def is_alike(shown, printed):
    (words, figures), (other_words, other_figures) = map(words_and_figures, (shown, printed))
    return words == other_words and all(
        abs(float(own) - float(other)) <= (POINTS if "." in own else 0)
        for own, other in zip(figures, other_figures, strict=True)
    )


def test_a_wrong_figure_would_be_found():
    shown = "Experience 5/5: accuracy 63.8% at step 237, 6,317 images/s"
    assert is_alike(shown, "Experience 5/5: accuracy 64.1% at step 237, 950 images/s")
    assert not is_alike(shown, shown.replace("63.8", "53.8"))
    assert not is_alike(shown, shown.replace("237", "238"))


@pytest.mark.xdist_group("slurm")
@pytest.mark.timeout(900)
@pytest.mark.usefixtures("cluster")
def test_the_tutorial_prints_what_it_shows():
    """Its `console` blocks install, start the cluster and upload, so they are not run."""
    printed = ""
    for language, text in BLOCKS:
        if language in ("py", "toml"):
            Path(re.match(r"# ([\w.]+)", text)[1]).write_text(text)
        elif language == "sh":
            printed = commands.run("bash", "-ec", text)
        elif language == "text":
            for line in text.splitlines():
                is_printed = any(is_alike(line, other) for other in printed.splitlines())
                assert line == "..." or is_printed, f"{line}\nis not in\n{printed}"

    expected = torch.load("runs/weighted/model.pt")
    torch.testing.assert_close(torch.load("runs/killed/model.pt"), expected, atol=0, rtol=0)
    torch.testing.assert_close(torch.load("runs/two/model.pt"), expected, atol=0.02, rtol=0)
    runs = list(Path("runs/sweep").glob("seed=*"))
    assert len(runs) == 4
    for run in runs:
        assert any(row.get("throughput/images_per_second") for row in wandb_file.rows(run))
