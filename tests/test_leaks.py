"""Secrets reach no file of ours, copies are no more open than their sources, and loads are safe."""

import dataclasses
import json
import os
import pickle
import stat
import tempfile
from pathlib import Path

import pytest
import torch

import cltoolkit as cl
from cltoolkit.base import privacy, secrets
from cltoolkit.checkpointing.shard_index import Reader
from cltoolkit.checkpointing.values import Unpacker
from cltoolkit.experiment.config import load_config
from tests import toys
from tests.commands import in_process
from tests.data import layouts

TOKEN = "made-up-4f9a1c7e2b8d"
PARTS = f"""
import cltoolkit as cl

def splits(token, url):
    assert token == {TOKEN!r} and {TOKEN!r} in url
    return cl.data.fashion_mnist_sample()

class Notifier(cl.strategies.Callback):
    def __init__(self, api_key):
        self.login = api_key
"""
CONFIG = f"""
callbacks = [{{ name = "private_parts:Notifier", api_key = "{TOKEN}" }}]
[benchmark]
dataset = "private_parts:splits"
take = 1
args = {{ token = "{TOKEN}", url = "https://me:{TOKEN}@example.org/data" }}
[wandb]
mode = "offline"
"""


def holders(folder):
    found = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    own = (path for path in found if not path.is_symlink() and path.is_file())
    return [path for path in own if TOKEN.encode() in path.read_bytes()]


@pytest.mark.slow
def test_a_submitted_configs_secrets_reach_its_parts_and_no_file_of_the_run(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.syspath_prepend(".")
    Path("private_parts.py").write_text(PARTS)
    Path("run.toml").write_text(CONFIG)
    output = tmp_path / "run"
    [results] = cl.submit("run.toml", output=output).results()
    in_process("report", output)

    assert results["steps"] > 0
    # The snapshot has the user's own files, which is why its copies keep their rights.
    assert [path for path in holders(output) if "code" not in path.parts] == []
    assert "run.toml" in [path.name for path in holders(output)]
    with pytest.raises(cl.InputError, match=r"benchmark\.args\.token is a secret.*Give it again"):
        load_config(output / "config.toml", ["callbacks=[]"])
    with pytest.raises(cl.InputError, match="different experiment"):
        cl.submit("run.toml", "benchmark.args.token=another", output=output)


@pytest.mark.parametrize(
    "value",
    [
        {"args": {"HF_TOKEN": TOKEN}},
        {"wandbApiKey": TOKEN},
        {"key": TOKEN},
        {"backend_token": TOKEN},
        {"api_keys": [TOKEN]},
        {"password": f"${TOKEN}"},
        {"url": f"https://{TOKEN}@example.org/x"},
        {"url": f"https://example.org/x?page=2&token={TOKEN}"},
        {"url": f"https://example.org/x?X-Amz-Signature={TOKEN}&page=2"},
        [["password", TOKEN]],
        ["train.py", "--hf-token", TOKEN, "--lr", "1"],
        ["train.py", f"--auth={TOKEN}"],
        [f"export WANDB_API_KEY={TOKEN}"],
    ],
)
def test_a_secret_is_masked_and_comes_back_in_a_job(value, monkeypatch):
    hidden = secrets.masked(value)
    assert TOKEN not in json.dumps(hidden) and secrets.masked(hidden) == hidden
    monkeypatch.setenv(secrets.VARIABLE, secrets.for_jobs()[secrets.VARIABLE])
    assert secrets.restored(hidden) == value


def test_settings_with_such_names_are_no_secrets():
    plain = {"pad_token": "<pad>", "tokens": 5, "key": "text", "tokenizer": "gpt2", "token": True}
    plain |= {"feature_key": "last_hidden_state", "metric_key": "accuracy/experience_1"}
    plain |= {"url": "ssh://git@example.org/x?page=2", "setup": ["export HF_TOKEN=$(cat token)"]}
    assert secrets.masked(plain) == plain


def test_a_profile_that_would_put_a_secret_into_the_job_script_is_refused(tmp_path):
    profile = {"cpus_per_task": 1, "time_minutes": 5, "setup": [f"export HF_TOKEN={TOKEN}"]}
    with pytest.raises(cl.InputError, match="shell that submits"):
        cl.submit(cluster=profile, output=tmp_path, dry_run=True)


@pytest.fixture
def open_folder():
    """One that all users can reach, with the usual umask."""
    umask = os.umask(0o022)
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        os.chmod(name, 0o755)
        yield Path(name)
    os.umask(umask)


def rights(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(
    ("folder_mode", "file_mode", "expected"),
    [(0o755, 0o644, 0o755), (0o750, 0o644, 0o750), (0o700, 0o644, 0o700), (0o755, 0o600, 0o700)],
)
def test_a_store_is_open_to_those_who_can_read_all_of_its_images(
    folder_mode, file_mode, expected, open_folder
):
    layouts.write_class_folders(open_folder / "photos", per_class=2)
    (open_folder / "photos").chmod(folder_mode)
    max(open_folder.glob("photos/*/*.*")).chmod(file_mode)
    places = {"cache_dir": open_folder / "cache", "stage_dir": open_folder / "stage"}
    cl.make_loader(cl.data.image_folder(open_folder / "photos"), 1, workers=0, **places).close()

    assert list(map(rights, open_folder.glob("cache/stores/*"))) == [expected]
    assert list(map(rights, open_folder.glob("stage/**/v2-*"))) == [0o700]


def test_cached_features_and_copies_of_unknown_sources_are_the_owners_alone(open_folder):
    cache = {"cache_dir": open_folder, "torch_threads": 1}
    toys.trainer(model=toys.mlp().freeze(), loader=cache).fit(toys.benchmark(None).take(1))
    assert list(map(rights, open_folder.glob("features*"))) == [0o700]
    privacy.narrow(open_folder, None)
    assert rights(open_folder) == 0o700


@pytest.mark.slow
def test_the_snapshot_of_a_private_project_is_private(open_folder, monkeypatch):
    (open_folder / "project").mkdir(0o700)
    monkeypatch.chdir(open_folder / "project")
    Path("train.py").touch()
    Path("credentials.json").write_text("{}")
    cl.submit("train.py", output=open_folder / "run")
    [copy] = open_folder.glob("run/jobs/001/code/*/credentials.json")
    assert (rights(copy), rights(copy.parent)) == (0o600, 0o700)


@dataclasses.dataclass
class Record:
    count: int


def test_a_checkpoint_makes_only_the_kinds_of_object_that_saving_allows():
    def made(kind):
        return Unpacker().unpack(("fields", (kind, {"count": ("plain", 3)})), None, "extra")

    assert made(f"{__name__}:Record") == Record(3)
    with pytest.raises(cl.InputError, match="never saves"):
        made("subprocess:Popen")
    state = "dict", [(("plain", "bit_generator"), ("plain", "seed"))]
    with pytest.raises(cl.InputError, match="its class seed"):
        Unpacker().unpack(("generator", ("numpy:Generator", state)), None, "extra")


def test_the_index_of_a_sharded_checkpoint_calls_nothing_that_it_names(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    for index in MakesAFolder(), torch.distributed.checkpoint.BytesStorageMetadata():
        (tmp_path / ".metadata").write_bytes(pickle.dumps(index))
        with pytest.raises(cl.InputError, match="not an index that cltoolkit wrote"):
            Reader(tmp_path)
    assert not (tmp_path / "made").exists()
