import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from cltoolkit.base.startup import heavy_imports

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or its import asks the internet for a newer version
# No test reaches a cloud, or looks for its credentials. Those of S3 name their own server.
for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
    del os.environ[name]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL="http://127.0.0.1:1",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
)
# Tests share their cores, where threads that spin while they wait slow all others down.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"

# Their tests start whole programs, download a model or wait for FFCV's compiler.
NEED_PROGRAMS = (
    *("tests/launchers", "cli/test_train.py", "test_kernel_cache.py", "test_wandb.py"),
    *("test_watchdog.py", "test_examples.py", "test_docs.py", "test_other_loops.py"),
    *("test_ffcv*.py", "test_pretrained.py", "test_published_downloads.py", "test_stored_runs.py"),
)


@pytest.fixture(autouse=True)
def cache(monkeypatch):
    """Each test, and each process that it starts, has an empty cache folder."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        monkeypatch.setenv("CLTOOLKIT_CACHE", folder)
        yield Path(folder)


@pytest.fixture(autouse=True)
def seeded():
    """What a test draws does not depend on the tests before it."""
    import numpy as np
    import torch

    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="Skip slow tests and second processes.")


def pytest_ignore_collect(collection_path, config):
    if config.getoption("quick") and any(map(collection_path.match, NEED_PROGRAMS)):
        return True
    return None


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with heavy_imports():
        return (yield)


@pytest.fixture(autouse=True, scope="session")
def one_process_if_quick(request):
    start = subprocess.Popen.__init__

    def skip(*_):
        pytest.skip("it needs a second process")

    def start_unless_python(process, args, *more, **settings):
        # Libraries may still ask `uname` and the like.
        if isinstance(args, list | tuple) and args[0] == sys.executable:
            skip()
        start(process, args, *more, **settings)

    with pytest.MonkeyPatch.context() as patch:
        if request.config.getoption("quick"):
            patch.setattr("multiprocessing.process.BaseProcess.start", skip)
            patch.setattr(subprocess.Popen, "__init__", start_unless_python)
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and item.config.getoption("quick"):
        pytest.skip("it takes seconds")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU: run `make standin`, or `make gpu` on a machine that has one")
    if item.get_closest_marker("hardware") and "STANDIN_GPUS" in os.environ:
        pytest.skip("needs a real GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """In CI, a test that skips on the stand-in has failed, unless it is listed as needing more."""
    report = yield
    is_strict = os.environ.get("CI") and "STANDIN_GPUS" in os.environ
    if is_strict and report.skipped and not item.get_closest_marker("hardware"):
        report.outcome = "failed"
        report.longrepr = f"It skipped on the stand-in: {report.longrepr}"
    return report
