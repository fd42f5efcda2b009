import ast
import re
import runpy
from pathlib import Path

import pytest

import cltoolkit as cl
from tests.commands import TORCHRUN, in_process, run
from tests.data import layouts

TESTS = Path(__file__).parent
EXAMPLES = TESTS.parent / "examples"


def test_every_example_is_named_in_the_code_of_a_test():
    nodes = [n for path in TESTS.rglob("test_*.py") for n in ast.walk(ast.parse(path.read_text()))]
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    texts = [n.value for n in nodes if isinstance(n, ast.Constant) and n not in docstrings]
    named = {text.removeprefix("examples/") for text in texts if isinstance(text, str)}
    assert [path.name for path in EXAMPLES.glob("*.*") if path.name not in named] == []


def test_the_scripts_learn(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("replay.py", "lazy_stream.py"):
        assert runpy.run_path(str(EXAMPLES / name))["results"].final_accuracy > 0.65


@pytest.mark.parametrize(
    "name", ["adapter_per_experience.py", "balanced_fine_tuning.py", "contrastive.py"]
)
def test_the_richer_strategies_learn(name):
    assert runpy.run_path(str(EXAMPLES / name), run_name="__main__")["results"].final_accuracy > 0.6


def test_a_loop_of_your_own_ends_the_same_on_one_and_two_ranks():
    printed = (run(*TORCHRUN, f"--nproc-per-node={n}", EXAMPLES / "own_loop.py") for n in (1, 2))
    one, two = (float(re.search(r"weights: ([\d.]+)", text)[1]) for text in printed)
    assert abs(one - two) < 2e-3


def test_a_strategy_of_your_own_trains_from_a_config_and_passes_the_check(tmp_path):
    printed = in_process("train", EXAMPLES / "own_strategy.toml", f"output={tmp_path}")
    assert float(re.search(r"Final accuracy +([\d.]+)%", printed)[1]) > 60
    strategy = runpy.run_path(str(EXAMPLES / "own_strategy.py"))["AnchoredReplay"]
    cl.testing.check_strategy(lambda: strategy(buffer_size=20))


def test_the_reference_config_trains(tmp_path):
    layouts.write_idx(tmp_path / "data")
    words = f"benchmark.root={tmp_path / 'data'}", f"output={tmp_path / 'run'}"
    assert "5 steps" in in_process("train", EXAMPLES / "split_fashion_mnist.toml", *words)
