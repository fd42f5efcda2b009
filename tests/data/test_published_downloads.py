"""Downloads, from a server on loopback that stands in for torchvision's mirrors."""

import hashlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from torchvision import datasets

from cltoolkit import InputError
from cltoolkit.data import published
from cltoolkit.data.published import roots
from tests.data import layouts

# One process imports torch, and forks the jobs. Each prints what it read.
JOBS = """
import json, os, sys
from torchvision.datasets import MNIST
from cltoolkit.data import published

MNIST.mirrors, MNIST.resources = json.loads(sys.argv[1])
for line in sys.stdin:
    if os.fork() == 0:
        try:
            os.write(1, f"{os.getpid()}\\n".encode())
            os.write(1, f"read {len(published.mnist()[0])}\\n".encode())
        finally:
            os._exit(0)
"""


class Mirror(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, self.server.folder / self.path.lstrip("/")
        if server.fault == "absent":
            return self.send_error(404)
        server.requests.append(path.name)
        data = path.read_bytes()
        self.send_response(200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        if server.fault and "t10k-images" in path.name:
            self.wfile.write(data[: len(data) // 2])
            if server.fault == "stall":
                if server.requests.count(path.name) == 2:  # the first only looks for a redirect
                    server.stalled.set()
                server.closing.wait()
        else:
            self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Mirror)
    server.handle_error = lambda *_: None  # torchvision hangs up after a look at the headers
    server.folder, server.fault, server.requests = layouts.write_idx(tmp_path), None, []
    server.stalled, server.closing = threading.Event(), threading.Event()
    server.url = f"http://127.0.0.1:{server.server_port}/"
    resources = [(path.name, md5(path)) for path in sorted(tmp_path.iterdir(), reverse=True)]
    for dataset in datasets.MNIST, datasets.FashionMNIST:
        monkeypatch.setattr(dataset, "mirrors", [server.url])
        monkeypatch.setattr(dataset, "resources", resources)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.closing.set()
    server.shutdown()
    server.server_close()


def md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


def folders_in(cache):
    return [path.name for path in (cache / "datasets").iterdir() if path.is_dir()]


@pytest.mark.parametrize("name", ["mnist", "fashion_mnist"])
def test_once_downloaded_a_dataset_needs_neither_network_nor_torchvision(mirror, name, monkeypatch):
    read = getattr(published, name)
    first = read(cache_dir=mirror.folder / "elsewhere")[0]
    assert first.targets.tolist() == layouts.labels_shown(first)
    mirror.requests.clear()
    monkeypatch.setitem(sys.modules, "torchvision", None)
    assert read(cache_dir=mirror.folder / "elsewhere")[0].fingerprint() == first.fingerprint()
    assert mirror.requests == []


@pytest.mark.parametrize("classes", [10, 100])
def test_cifar_downloads_into_the_cache(mirror, classes, cache, monkeypatch):
    dataset = getattr(datasets, f"CIFAR{classes}")
    layouts.write_cifar(mirror.folder, classes, archive=True)
    monkeypatch.setattr(dataset, "url", mirror.url + dataset.filename)
    monkeypatch.setattr(dataset, "tgz_md5", md5(mirror.folder / dataset.filename))
    for files in "train_list", "test_list":
        monkeypatch.setattr(dataset, files, [(name, None) for name, _ in getattr(dataset, files)])
    monkeypatch.setitem(dataset.meta, "md5", None)
    _, test = getattr(published, f"cifar{classes}")()
    assert test.targets.tolist() == layouts.labels_shown(test) == list(range(classes))
    assert folders_in(cache) == [dataset.base_folder]


@pytest.mark.parametrize("fault", ["absent", "cut", "stall"])
def test_a_failed_download_says_to_set_the_root_and_leaves_nothing(
    mirror, fault, cache, monkeypatch
):
    monkeypatch.setattr(roots, "STALL_SECONDS", 0.3)
    mirror.fault = fault
    with pytest.raises(InputError, match=r"MNIST could not be downloaded .* set benchmark\.root"):
        published.mnist()
    assert folders_in(cache) == []


def test_of_jobs_that_wait_on_a_killed_download_one_repeats_it_for_all(mirror, cache):
    published.mnist(cache_dir=mirror.folder / "alone")
    one_download = sorted(mirror.requests)
    mirror.fault = "stall"
    mirror.requests.clear()
    source = json.dumps([datasets.MNIST.mirrors, datasets.MNIST.resources])
    with subprocess.Popen(
        [sys.executable, "-c", JOBS, source],
        cwd=Path(__file__).parents[2],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        bufsize=1,
    ) as jobs:

        def start_job():
            jobs.stdin.write("\n")
            return int(jobs.stdout.readline())

        first = start_job()
        assert mirror.stalled.wait(60)
        for _ in range(3):
            start_job()
        time.sleep(0.2)  # for them to reach the lock
        assert folders_in(cache) == [".MNIST.download"]
        mirror.fault = None
        mirror.requests.clear()
        os.kill(first, signal.SIGKILL)
        assert jobs.communicate(timeout=60)[0].splitlines() == ["read 40"] * 3
    assert sorted(mirror.requests) == one_download
    assert folders_in(cache) == ["MNIST"]
