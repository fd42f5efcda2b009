"""scripts/gpu_check.py, on the stand-in."""

import os
import runpy
import shutil
import sys
from pathlib import Path

import pytest

from tests import commands, parts
from tests.standin.standin import variables

ROOT = Path(__file__).parents[1]
SCRIPT = ROOT / "scripts/gpu_check.py"


def test_its_parts_have_every_file_of_gpu_tests():
    named = {word for part in runpy.run_path(SCRIPT)["PARTS"].values() for word in part.arguments}
    marked = [path for path in ROOT.glob("tests/**/*.py") if "mark" + ".gpu" in path.read_text()]
    assert marked and {str(path.relative_to(ROOT)) for path in marked} <= named


@pytest.mark.long
def test_parts_that_run_in_separate_jobs_make_one_report(tmp_path):
    parts.require(shutil.which("g++"), "apt-get install g++")
    command = sys.executable, SCRIPT, "--output", tmp_path
    commands.run(*command, "rules", env=os.environ | variables(1))
    commands.run(*command, "steps", "--limit=0.1", status=1, env=os.environ | variables(1))

    report = (tmp_path / "report.md").read_text()
    for words in "rules: passed", "steps: stopped at its time limit", "ranks: not run", "not a GPU":
        assert words in report
