"""What a submission copies, and that an edit after it changes no queued run."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import cltoolkit as cl
from cltoolkit.launchers import code_copy
from cltoolkit.launchers.snapshot import take_snapshot
from tests.launchers.experiment import ROOT

pytestmark = pytest.mark.usefixtures("project")


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def snapshot_in(project):
    home = project / "runs/x/jobs/001"
    home.mkdir(parents=True)
    (home.parent / ".lock").touch()
    return take_snapshot(home, None)


def test_a_queued_script_sees_no_edit_to_its_code_its_configs_or_an_editable_package(
    project, tmp_path, monkeypatch
):
    """The sweep's first run makes the edits, and the second reports what it sees."""
    toolkit = tmp_path / "checkout"
    skipped = shutil.ignore_patterns("__pycache__", "sample")
    shutil.copytree(ROOT / "cltoolkit", toolkit / "cltoolkit", ignore=skipped)
    site = tmp_path / "site-packages"
    edited = [
        *("scripts/sibling.py", "src/deep/net.py", "conf/a.yaml", "conf/b.yaml"),
        *(tmp_path / "library/on_path.py", tmp_path / "hooked/by_hook/__init__.py"),
        toolkit / "cltoolkit/base/added.py",
    ]
    write(dict.fromkeys(edited, "V = 'submitted'"))
    write(
        {
            "results.json": "of an earlier run",
            site / "by_hook-1.dist-info/METADATA": "Name: by_hook\nVersion: 1",
            site / "by_hook-1.dist-info/top_level.txt": "by_hook",
            site / "by_hook-1.dist-info/direct_url.json": '{"dir_info": {"editable": true}}',
            site / "hook.py": (  # as setuptools installs one
                "import sys, importlib.machinery as m\n"
                "class Finder:\n"
                "    def find_spec(name, *_):\n"
                f"        return m.PathFinder.find_spec(name, [{str(tmp_path / 'hooked')!r}])\n"
                "sys.meta_path.append(Finder)\n"
            ),
            "scripts/train.py": (
                "import json, os, pathlib, sys\n"
                "if sys.argv[1] == '0':\n"
                f"    for name in {[*map(str, edited), 'scripts/train.py']}:\n"
                "        pathlib.Path(name).write_text('V = 0')\n"
                f"    pathlib.Path({str(toolkit / 'cltoolkit/launchers/task.py')!r}).unlink()\n"
                "    sys.exit()\n"
                "sys.path.append(os.getcwd())\n"
                "import sibling, src.deep.net as net, on_path, by_hook, cltoolkit.base.added\n"
                "seen = [m.V for m in (sibling, net, on_path, by_hook, cltoolkit.base.added)]\n"
                "beside = pathlib.Path(__file__).parents[1] / 'conf/b.yaml'\n"
                "for config in pathlib.Path(sys.argv[2].partition('=')[2]), beside:\n"
                "    seen.append(config.read_text()[5:-1])\n"
                "pathlib.Path(sys.argv[4]).write_text(json.dumps(seen))\n"
                "try: open('conf/b.yaml')\n"
                "except Exception as error: print(os.environ['CLTOOLKIT_OUTPUT'], error)\n"
            ),
        }
    )
    monkeypatch.setenv("PYTHONPATH", f"{toolkit}:{site}:{tmp_path / 'library'}")
    words = "scripts/train.py", "output=run", "--sweep", "turn=0,1", "--", "{turn}"
    words += "--config=conf/a.yaml", "--out", "results.json"
    program = "import hook, cltoolkit.cli; cltoolkit.cli.main()"
    command = sys.executable, "-c", program, "submit", *words
    done = subprocess.run(command, capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(Path("results.json").read_text()) == ["submitted"] * 7
    assert (
        "turn=1 conf/b.yaml has been edited since this job was"
        in Path("run/jobs/001/local_1_0_log.out").read_text()
    )


def test_datasets_environments_and_run_folders_are_linked_and_never_copied(project):
    others = {
        **{f"images/a/{n}.jpg": "" for n in range(3)},
        **{f"notes/{n}.json": "" for n in range(101)},
        "env/pyvenv.cfg": "",
        "env/bin/activate_this.py": "",
        ".hidden/a.py": "",
        "old/run.json": "",
        "old/metrics.jsonl": "",
        "old/config.toml": "",
        "sweep/jobs/.lock": "",
        "sweep/jobs/001/code/a.py": "",
        "weights.pt": "",
        "huge.json": " " * (code_copy.LARGEST_CONFIG + 1),
    }
    write(others | {"configs/run.json": "{}", "tools/a/b.py": "", "tools/a/b.npy": ""})
    Path("tools/loop").symlink_to(project)
    copy = snapshot_in(project).copy_of(project)

    assert all((copy / name).resolve() == project / name for name in [*others, "tools/a/b.npy"])
    for name in "configs/run.json", "tools/a/b.py", "config.toml":
        assert (copy / name).resolve(strict=True) == copy / name
    assert not (copy / "runs/x").exists()


@pytest.mark.parametrize("limit", ["LARGEST_FOLDER", "MOST_ENTRIES", "MOST_BYTES"])
def test_code_past_a_limit_is_linked_with_a_warning(limit, project, monkeypatch, caplog):
    monkeypatch.setattr(code_copy, limit, 3)
    pythons_own = [entry for entry in sys.path if entry.startswith((sys.prefix, sys.base_prefix))]
    monkeypatch.setattr(sys, "path", pythons_own)  # any checkout there would meet the limits first
    write({f"big/{n}.py": "" for n in range(4)})
    snapshot = snapshot_in(project)
    assert (snapshot.copy_of(project) / "big").is_symlink()
    assert "Some code is not copied" in caplog.text and str(project / "big") in caplog.text


@pytest.mark.long
def test_a_function_imports_a_folder_with_no_init_file_as_it_was_submitted():
    def work(output, turn):
        if turn == 0:
            return Path("src/net.py").write_text("V = 'edited'")
        import src.net

        return src.net.V, "jobs" in Path(cl.__file__).parts

    write({"src/net.py": "V = 'submitted'"})
    assert cl.submit(work, output="run", sweep={"turn": [0, 1]}).results()[1] == ("submitted", True)
