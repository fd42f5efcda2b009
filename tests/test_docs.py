import re
import subprocess
from operator import attrgetter
from pathlib import Path

import pytest
import typer

import cltoolkit as cl
from cltoolkit.cli import app
from cltoolkit.experiment.config import load_config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def pages_with(language):
    return pytest.mark.parametrize(
        "page", [page for page in PAGES if blocks(page, language)], ids=lambda page: page.name
    )


@pages_with("python")
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for code in blocks(page, "python"):
        exec(compile(code, page, "exec"), namespace)


@pages_with("toml")
def test_the_configs_are_valid(page, tmp_path):
    for text in blocks(page, "toml"):
        if "profile" not in text.splitlines()[0]:
            (tmp_path / "config.toml").write_text(text)
            load_config(tmp_path / "config.toml")


@pages_with("py")
def test_the_code_that_cannot_run_by_itself_compiles_and_uses_names_that_exist(page):
    for code in blocks(page, "py"):
        compile(code, page, "exec")
        for name in re.findall(r"\bcl\.([\w.]+\w)", code):
            attrgetter(name)(cl)


@pages_with("sh")
def test_the_shell_lines_parse_and_use_commands_flags_and_targets_that_exist(page):
    text = "".join(blocks(page, "sh"))
    subprocess.run(["bash", "-n"], input=text, text=True, check=True)
    known = typer.main.get_command(app).commands
    for name, words in re.findall(
        r"(?<!import )\bcltoolkit (\w+)([^#\n]*)", text.replace("\\\n", "")
    ):
        own = {flag for parameter in known[name].params for flag in parameter.opts}
        assert set(re.findall(r" (--[\w-]+)", words.partition(" -- ")[0])) <= own
    for target in re.findall(r"^make (\w+)", text, re.MULTILINE):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()


def test_each_page_opens_with_an_example_of_code():
    def has_example(page):
        opening = page.read_text().split("\n## ")[0]
        return re.search(r"^```(python|py|sh|toml|console)\n[^`]", opening, re.MULTILINE)

    assert [page.name for page in PAGES if not has_example(page)] == ["architecture.md"]  # a chart


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
