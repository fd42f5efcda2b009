"""Data at URLs, from a real S3 server and a web server on the loopback address."""

import gc
import hashlib
import io
import multiprocessing
import os
import pickle
import re
import runpy
import shutil
import signal
import stat
import subprocess
import sys
import threading
import time
import uuid
import weakref
from contextlib import contextmanager
from functools import cache as memoized
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice, repeat
from pathlib import Path

import botocore.session
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

import cltoolkit as cl
from cltoolkit.base.errors import InputError
from cltoolkit.data.locations import Storage
from cltoolkit.data.remote import downloads, objects
from cltoolkit.experiment.benchmark import build_benchmark
from cltoolkit.experiment.config import load_config
from cltoolkit.launchers import runs
from tests import toys
from tests.commands import TORCHRUN, in_process, run
from tests.data import s3_server
from tests.data.s3_server import BUCKET, GUEST, LOOPBACK, OWNER, Proxy, environment, in_background
from tests.data.shard_files import bytes_below, encoded, write_parquet, write_tar
from tests.parts import require

pytestmark = [pytest.mark.xdist_group("s3"), pytest.mark.slow]

EXAMPLE = Path(__file__).parents[2] / "examples" / "from_s3.py"
TO_TENSOR = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
TRAIN = [f"train-{number}.tar" for number in range(4)]
PART_BYTES = 5 * 2**20  # the least that S3 takes


def samples(seed, count=12):
    pixels, labels = toys.arrays(count // 3, 3, seed)
    images = (encoded(Image.fromarray(image).convert("RGB")) for image in pixels)
    return [("jpg", image, int(label)) for image, label in zip(images, labels, strict=True)]


def npy(seed, count):
    np.save(file := io.BytesIO(), np.random.default_rng(seed).integers(0, 50, count, np.uint16))
    return file.getvalue()


@pytest.fixture(scope="module")
def server():
    require(s3_server.WEED.exists(), s3_server.REMEDY)
    with s3_server.serving() as started, pytest.MonkeyPatch.context() as patch:
        # Or each client takes 0.15 s to parse the description of the API again.
        patch.setattr(botocore.session, "create_loader", memoized(botocore.session.create_loader))
        yield started


@pytest.fixture(scope="module")
def disk(tmp_path_factory):
    folder = tmp_path_factory.mktemp("disk")
    for seed, name in enumerate([*TRAIN, "test-0.tar"]):
        write_tar(folder / "tar" / name, samples(seed))
        write_parquet((folder / "parquet" / name).with_suffix(".parquet"), samples(seed))
    (folder / "tokens").mkdir()
    for seed in range(3):
        (folder / "tokens" / f"{seed}.npy").write_bytes(npy(seed, 400))
    return folder


@pytest.fixture(scope="module")
def url(server, disk):
    """The same files as `disk`. No test changes them."""
    return server.upload(disk, f"s3://{BUCKET}/shared")


@pytest.fixture
def own_url(server, disk):
    return server.upload(disk / "tar", f"s3://{BUCKET}/{uuid.uuid4().hex}")


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(objects, "RETRY_SECONDS", (0.0, 0.0))


@pytest.fixture
def proxy(server, monkeypatch):
    """The environment names it as the endpoint, with the owner's keys."""
    with in_background(Proxy(server.port)) as started:
        for name, value in environment(started.endpoint).items():
            monkeypatch.setenv(name, value)
        yield started


@pytest.fixture
def web(disk):
    """A proxy in front of a plain web server of `disk`."""

    class Files(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    files = ThreadingHTTPServer((LOOPBACK, 0), partial(Files, directory=disk))
    with in_background(files), in_background(Proxy(files.server_port)) as started:
        yield started


def assert_same(remote, local, transform=TO_TENSOR):
    assert np.array_equal(remote.ids, local.ids)
    assert [s.fingerprint() for s in remote.sources] == [s.fingerprint() for s in local.sources]
    loaders = (cl.make_loader(one, 8, transform=transform, seed=3) for one in (remote, local))
    pairs = list(zip(*(islice(loader, 6) for loader in loaders), strict=True))
    assert pairs
    for first, second in pairs:
        assert all(torch.equal(getattr(first, k), getattr(second, k)) for k in ("x", "y", "id"))


def copies(cache):
    return {path.name.removeprefix("0-"): path for path in cache.glob("downloads-*/*/0-*")}


def room_for(shards, disk):
    return (shards + 0.5) * (disk / "tar" / TRAIN[0]).stat().st_size / 1e9


@contextmanager
def clear_error(*parts):
    """One line that has `parts` and no secret, with no library's traceback behind it."""
    started = time.monotonic()
    with pytest.raises(InputError) as raised:
        yield
    error = raised.value
    assert time.monotonic() - started < 10
    assert [part for part in parts if part not in str(error)] == [], str(error)
    assert "\n" not in str(error) and "made-up" not in str(error)
    assert error.__cause__ is None and (error.__context__ is None or error.__suppress_context__)


def test_subprocesses_reach_no_cloud_and_look_for_no_credentials():
    program = "import os; print(*(f'{k}={v}' for k, v in os.environ.items() if k[:4] == 'AWS_'))"
    assert set(run(sys.executable, "-c", program).split()) == {
        "AWS_EC2_METADATA_DISABLED=true",
        f"AWS_ENDPOINT_URL=http://{LOOPBACK}:1",
        f"AWS_CONFIG_FILE={os.devnull}",
        f"AWS_SHARED_CREDENTIALS_FILE={os.devnull}",
    }


def test_the_server_listens_only_on_loopback(server):
    require(shutil.which("ss"), "apt-get install iproute2")
    own = [row for row in run("ss", "-Htulnp").splitlines() if f"pid={server.process.pid}," in row]
    assert {row.split()[4].rpartition(":")[0] for row in own} == {LOOPBACK}


# The same data as on disk


@pytest.mark.parametrize("names", ["/train-{0..3}.#", "/train-*.#", "", "/"])
@pytest.mark.parametrize("kind", ["tar", "parquet"])
def test_shards_at_a_url_are_those_on_disk(kind, names, url, disk, proxy):
    read = getattr(cl.data, f"from_{kind}")
    place = f"/{kind}{names.replace('#', kind)}"
    assert_same(read(f"{url}{place}"), read(f"{disk}{place}"))


@pytest.mark.parametrize("place", ["/tokens/1.npy", "/tokens/{0..2}.npy", "/to*/?.npy", "/tokens"])
def test_tokens_at_a_url_are_those_on_disk(place, url, disk, proxy):
    remote, local = (cl.data.from_tokens(f"{root}{place}", 8) for root in (url, disk))
    assert_same(remote, local, None)


@pytest.mark.parametrize("kind", ["tar", "parquet"])
def test_load_splits_a_url_as_it_does_a_folder(kind, url, disk, server):
    options = {"endpoint_url": server.endpoint, **OWNER}
    remote = cl.data.load(kind, f"{url}/{kind}", storage_options=options)
    for own, local in zip(remote, cl.data.load(kind, disk / kind), strict=True):
        assert_same(own, local)


def test_urls_and_paths_mix_in_a_list(url, disk, proxy):
    paths = [disk / "tar" / name for name in TRAIN]
    mixed = [paths[0], f"{url}/tar/{TRAIN[1]}", paths[2], f"{url}/tar/{TRAIN[3]}"]
    assert_same(cl.data.from_tar(mixed), cl.data.from_tar(paths))


def test_a_key_may_have_spaces_and_signs(server, disk, proxy):
    folder = server.upload(disk / "tar", f"s3://{BUCKET}/a b+c=é%20")
    assert_same(cl.data.from_tar(folder), cl.data.from_tar(disk / "tar"))


@pytest.mark.parametrize("place", ["/tar/train-*.tar", "/tar"])
def test_any_fsspec_filesystem_is_read(place, disk):
    assert_same(cl.data.from_tar(f"file://{disk}{place}"), cl.data.from_tar(f"{disk}{place}"))


@pytest.mark.parametrize("place", ["/tar/train-{0..3}.tar", "/tar/train-*.tar", "/tar/"])
def test_shards_on_a_web_server_are_those_on_disk_and_are_fetched_once(place, web, disk):
    for _ in range(2):
        assert_same(cl.data.from_tar(f"{web.endpoint}{place}"), cl.data.from_tar(f"{disk}{place}"))
    assert [web.downloads[name] for name in TRAIN] == [1] * 4


def write_config(path, benchmark):
    path.write_text(f"{benchmark}\n[train]\nbatch_size = 8\ndevice = 'cpu'\n")
    return path


def tar_config(folder, root):
    text = f"[benchmark]\ndataset = 'tar'\nroot = '{root}'\nexperiences = 3"
    return write_config(folder / "tar.toml", text)


def corpora_config(folder, root):
    corpora = [f"{root}/0.npy", f"{root}/[12].npy"]
    return write_config(folder / "corpora.toml", f"[benchmark]\ncorpora = {corpora}\nlength = 8")


def test_a_configs_corpora_at_urls_are_those_on_disk(url, disk, proxy, tmp_path):
    words = ["model.name=transformers/none"]
    configs = (load_config(corpora_config(tmp_path, f"{at}/tokens"), words) for at in (url, disk))
    for remote, local in zip(*(build_benchmark(one).stream for one in configs), strict=True):
        assert_same(remote.train, local.train, None)
        assert_same(remote.test, local.test, None)


def test_a_config_downloads_into_its_stage_dir_within_its_bound(url, disk, proxy, tmp_path, cache):
    words = "train", tar_config(tmp_path, f"{url}/tar"), f"output={tmp_path / 'run'}"
    words += (f"loader.stage_dir={tmp_path / 'node'}",)
    with clear_error("loader.download_gigabytes"):
        in_process(*words, f"loader.download_gigabytes={room_for(4, disk):.9f}")
    assert not proxy.downloads
    assert "Final accuracy" in in_process(*words)
    assert len(copies(tmp_path / "node")) == 5 and not copies(cache)
    assert bytes_below(tmp_path / "node") < 1.1 * bytes_below(disk / "tar")  # not staged again


def test_a_submit_lists_the_data_and_downloads_none(url, proxy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    configs = tar_config(tmp_path, f"{url}/tar"), corpora_config(tmp_path, f"{url}/tokens")
    for config in configs:
        _, planned = runs.of_config(config, ["model.name=transformers/none"], {}, None, False)
        assert runs.check_and_download(planned) == []  # so nothing is packed either
    assert proxy.listings and not proxy.downloads
    with clear_error(f"{url}/none"):
        cl.submit(tar_config(tmp_path, f"{url}/none"), output="run")
    assert not Path("run").exists()


@pytest.mark.long
def test_a_submitted_run_downloads_its_data_and_finishes(url, proxy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    submission = cl.submit(tar_config(tmp_path, f"{url}/tar"), output="run")
    assert [one.state for one in submission.status()] == ["finished"]
    assert list(proxy.downloads.values()) == [1] * 5


def test_a_pickled_dataset_downloads_for_itself(url, disk, proxy, cache):
    def both(root):
        return cl.data.from_tar(f"{root}/tar"), cl.data.from_tokens(f"{root}/tokens", 8)

    pickled = pickle.dumps(both(url))
    shutil.rmtree(cache)  # as on another node
    for remote, local, transform in zip(
        pickle.loads(pickled), both(disk), (TO_TENSOR, None), strict=True
    ):
        assert_same(remote, local, transform)
    assert list(proxy.downloads.values()) == [2] * 8


# Resumes


def trainer(**settings):
    torch.manual_seed(0)
    return toys.trainer(model=cl.models.mlp((3, 8, 8), 3, hidden=[16]), **settings)


def split_stream(root):
    return cl.benchmarks.class_incremental(*cl.data.load("tar", f"{root}/tar"), 3, TO_TENSOR)


def lazy_stream(root, before=lambda name: None, **settings):
    def experiences():
        for name in TRAIN:
            before(name)
            yield cl.data.from_tar(f"{root}/tar/{name}", **settings)

    test = cl.data.from_tar(f"{root}/tar/test-0.tar", **settings)
    return cl.benchmarks.from_stream(experiences, test, transform=TO_TENSOR, keep_past=False)


def test_a_run_stopped_on_disk_resumes_from_s3_and_back(url, disk, proxy, tmp_path):
    expected = toys.weights(trainer(), split_stream(disk))
    for root, step in (disk, 1), (url, 3):
        stopping = trainer(output=tmp_path, loggers=[toys.signal_at(step)], log_every=1)
        with pytest.raises(cl.Interrupted):
            stopping.fit(split_stream(root))
    rows = []
    resumed = trainer(output=tmp_path, loggers=[rows.append], log_every=1)
    assert toys.distance(toys.weights(resumed, split_stream(disk)), expected) == 0
    assert min(row["step"] for row in rows if "train/loss" in row) > 3


@pytest.mark.long
def test_a_configs_run_is_the_same_with_another_root_and_bound(url, disk, proxy, tmp_path):
    words = "train", tar_config(tmp_path, disk / "tar"), f"output={tmp_path / 'run'}"
    in_process(*words)
    moved = f"benchmark.root={url}/tar", "loader.download_gigabytes=1"
    assert "Final accuracy" in in_process(*words, *moved)


@pytest.mark.parametrize("fault", ["cut", "down"])
def test_a_run_resumes_after_its_connection_broke(fault, url, disk, proxy, tmp_path):
    def break_at_third(name):
        if name == TRAIN[2]:
            proxy.faults[name] = repeat("cut")
            proxy.is_down = fault == "down"

    with clear_error(f"{url}/tar/{TRAIN[2]}", "run the same command again"):
        trainer(output=tmp_path).fit(lazy_stream(url, break_at_third))
    proxy.faults.clear()
    proxy.is_down = False
    rows = []
    resumed = toys.weights(trainer(output=tmp_path, loggers=[rows.append]), lazy_stream(url))
    assert toys.distance(resumed, toys.weights(trainer(), lazy_stream(disk))) == 0
    assert rows[0]["step"] >= 2
    assert [proxy.downloads[name] for name in TRAIN[:2]] == [1, 1]
    assert not [p for p in tmp_path.rglob("*") if p.is_file() and b"made-up" in p.read_bytes()]


# Downloads and their checks


@contextmanager
def holders(count, place):
    """Processes that open `place` at the same moment and keep it open. Yields their lengths."""
    context = multiprocessing.get_context("fork")
    together, lengths = context.Barrier(count), context.Queue()

    def hold():
        together.wait()
        dataset = cl.data.from_tar(place)
        lengths.put(len(dataset))
        signal.pause()

    processes = [context.Process(target=hold) for _ in range(count)]
    for one in processes:
        one.start()
    try:
        yield [lengths.get(timeout=60) for _ in processes]
    finally:
        for one in processes:
            one.kill()
            one.join()


def test_processes_share_each_download_which_stays_until_they_end(url, disk, proxy, cache):
    other = partial(cl.data.from_tar, f"{url}/tar/test-0.tar", download_gigabytes=room_for(4, disk))
    with holders(3, f"{url}/tar/train-*.tar") as lengths:
        assert lengths == [48] * 3
        assert proxy.downloads == dict.fromkeys(TRAIN, 1)
        with clear_error("in use already"):
            other()
        assert sorted(copies(cache)) == TRAIN
    other()  # the killed processes' pins count no more
    assert len(copies(cache)) == 4


def test_a_forked_worker_leaves_its_parents_clients_alone(url, proxy):
    def collect():
        gc.collect()
        sys.exit(0 if client() else 1)

    gc.disable()
    try:
        storage = Storage()
        storage.find(f"{url}/tar", (".tar",))
        client = weakref.ref(storage._store(url)._files)
        client().cycle = client()
        del storage
        worker = multiprocessing.get_context("fork").Process(target=collect)
        worker.start()
    finally:
        gc.enable()
    worker.join()
    assert worker.exitcode == 0
    gc.collect()
    assert client() is None


def test_a_warm_start_downloads_only_an_object_that_was_replaced(own_url, server, proxy, tmp_path):
    first = cl.data.from_tar(own_url)
    assert_same(cl.data.from_tar(own_url), first)
    assert list(proxy.downloads.values()) == [1] * 5
    new = write_tar(tmp_path / TRAIN[1], samples(9))
    server.files.pipe(f"{own_url}/{TRAIN[1]}", new.read_bytes())
    second = cl.data.from_tar(own_url)
    assert proxy.downloads.total() == 6 and proxy.downloads[TRAIN[1]] == 2
    assert second.sources[0].fingerprint() != first.sources[0].fingerprint()
    assert_same(cl.data.from_tar(f"{own_url}/{TRAIN[1]}"), cl.data.from_tar(new))


def test_an_object_that_is_replaced_after_its_listing_is_refused(own_url, server, proxy, tmp_path):
    pickled = pickle.dumps(cl.data.from_tar(own_url, download_dir=tmp_path / "node"))
    shutil.rmtree(tmp_path / "node")
    server.files.pipe(f"{own_url}/{TRAIN[1]}", b"other")
    with clear_error(f"{own_url}/{TRAIN[1]} has been replaced"):
        pickle.loads(pickled)


def test_an_object_that_has_vanished_from_a_glob_is_named(own_url, server, proxy):
    cl.data.from_tar(f"{own_url}/*.tar")
    server.files.rm_file(f"{own_url}/{TRAIN[1]}")
    with clear_error("vanished", f"{own_url}/{TRAIN[1]}"):
        cl.data.from_tar(f"{own_url}/*.tar")


@pytest.mark.parametrize("fault", ["corrupt", "cut", "busy"])
def test_a_failed_transfer_is_retried_and_a_lasting_failure_raises(fault, url, disk, proxy, cache):
    proxy.faults = {TRAIN[0]: iter([fault] * 2), TRAIN[1]: repeat(fault)}
    cl.data.from_tar(f"{url}/tar/{TRAIN[0]}")
    assert copies(cache)[TRAIN[0]].read_bytes() == (disk / "tar" / TRAIN[0]).read_bytes()
    with clear_error(f"{url}/tar/{TRAIN[1]}", "3 attempts", "checksum" * (fault == "corrupt")):
        cl.data.from_tar(f"{url}/tar/{TRAIN[1]}")
    assert proxy.downloads == dict.fromkeys(TRAIN[:2], 3)
    assert list(copies(cache)) == [TRAIN[0]] and not list(cache.rglob("*.partial"))


@pytest.mark.parametrize("cuts", [[], [PART_BYTES, 2 * PART_BYTES + 2**22]], ids=["one", "unequal"])
def test_a_multipart_upload_is_checked_too(cuts, server, proxy, cache):
    data = npy(0, max(cuts, default=0) // 2 + 100)
    parts = [data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    place = f"s3://{BUCKET}/parts.npy"
    server.upload_in_parts(place, parts)
    # This version of SeaweedFS serves the parts, but does not give S3's ETag for them.
    sums = b"".join(hashlib.md5(part).digest() for part in parts)
    proxy.etags["parts.npy"] = f"{hashlib.md5(sums).hexdigest()}-{len(parts)}"
    proxy.faults["parts.npy"] = iter([None] * (len(parts) // 2) + ["corrupt"])
    cl.data.from_tokens(place, 8)
    assert proxy.downloads["parts.npy"] == 2 * len(parts)
    assert copies(cache)["parts.npy"].read_bytes() == data


@pytest.mark.parametrize("etag", ["", f"{hashlib.md5(b'').hexdigest()}-4"])
def test_an_object_with_a_useless_etag_is_known_by_its_time(etag, server, proxy, cache):
    server.upload_in_parts(place := f"s3://{BUCKET}/timed.npy", [npy(0, 100)])
    proxy.etags["timed.npy"] = etag
    (file,) = Storage().find(place, (".npy",))
    assert file.version == str(server.files.info(place)["LastModified"])
    for _ in range(2):
        cl.data.from_tokens(place, 8)
    assert proxy.downloads["timed.npy"] == 1
    assert copies(cache)["timed.npy"].read_bytes() == npy(0, 100)


@pytest.mark.parametrize("damage", ["flip", "truncate", "delete", "touch"])
def test_a_copy_is_fetched_again_only_if_it_is_damaged(damage, url, proxy, cache):
    cl.data.from_tar(f"{url}/tar/{TRAIN[0]}")
    copy = copies(cache)[TRAIN[0]]
    whole = copy.read_bytes()
    copy.unlink()
    left = {"flip": whole[:2000] + b"?" + whole[2001:], "truncate": whole[:2000], "touch": whole}
    if damage in left:
        copy.write_bytes(left[damage])
    cl.data.from_tar(f"{url}/tar/{TRAIN[0]}")
    assert copy.read_bytes() == whole
    assert proxy.downloads[TRAIN[0]] == (1 if damage == "touch" else 2)


def test_downloads_and_their_indexes_are_private_to_the_user(url, proxy, cache):
    cache.chmod(0o755)
    cl.data.from_tar(f"{url}/tar")
    folders = {path.parents[1] for path in copies(cache).values()}
    folders |= {path.parent for path in cache.rglob("index_*.json")}
    assert [stat.S_IMODE(folder.stat().st_mode) for folder in folders] == [0o700] * 2


def test_a_failure_does_not_wait_for_the_retries_of_other_downloads(
    own_url, server, proxy, tmp_path, monkeypatch
):
    pickled = pickle.dumps(cl.data.from_tar(own_url, download_dir=tmp_path / "node"))
    shutil.rmtree(tmp_path / "node")
    server.files.rm_file(f"{own_url}/{TRAIN[3]}")
    proxy.faults[TRAIN[0]] = repeat("busy")
    monkeypatch.setattr(objects, "RETRY_SECONDS", (60,))
    with clear_error(f"There is no {own_url}/{TRAIN[3]}"):
        pickle.loads(pickled)
    assert not [one for one in threading.enumerate() if one.name.startswith("ThreadPool")]


# The bound


def test_data_that_does_not_fit_stops_before_any_download_with_its_size(url, disk, proxy):
    with pytest.raises(InputError, match=f"needs {bytes_below(disk / 'tar') / 1e6:.4g} MB") as stop:
        cl.data.load("tar", f"{url}/tar", download_gigabytes=room_for(4, disk))
    assert not proxy.downloads
    advised = float(re.search(r"to (\S+) or more", str(stop.value))[1])
    cl.data.load("tar", f"{url}/tar", download_gigabytes=advised)


def test_by_default_half_of_the_disk_is_used_and_what_is_there_is_not_refused(
    url, disk, proxy, monkeypatch
):
    def leave(shards):
        usage = shutil.disk_usage(disk)._replace(free=room_for(shards, disk) * 1e9)
        monkeypatch.setattr(downloads.shutil, "disk_usage", lambda _: usage)

    for shards, remedy in (4, "larger disk"), (9, "download_gigabytes"):
        leave(shards)
        with clear_error(remedy):
            cl.data.from_tar(f"{url}/tar")
    for shards in 10, 0:
        leave(shards)
        cl.data.from_tar(f"{url}/tar")
    assert proxy.downloads.total() == 5


def test_the_least_recently_opened_download_that_is_not_in_use_is_evicted(url, disk, proxy, cache):
    def read(name):
        return cl.data.from_tar(f"{url}/tar/{name}", download_gigabytes=room_for(3, disk))

    in_use = read(TRAIN[0])
    for name in TRAIN[1], TRAIN[2], TRAIN[1]:
        read(name)
    gc.collect()
    read(TRAIN[3])
    assert sorted(copies(cache)) == [TRAIN[0], TRAIN[1], TRAIN[3]]
    assert_same(in_use, cl.data.from_tar(disk / "tar" / TRAIN[0]))


def test_a_lazy_stream_that_is_larger_than_the_cache_trains(url, disk, proxy, cache):
    held = []
    stream = lazy_stream(
        url, lambda _: held.append(len(copies(cache))), download_gigabytes=room_for(3, disk)
    )
    weights = toys.weights(trainer(), stream)
    assert toys.distance(weights, toys.weights(trainer(), lazy_stream(disk))) == 0
    assert max(held) == len(copies(cache)) == 3
    assert list(proxy.downloads.values()) == [1] * 5


# Errors

PLACES = ["/tar/train-{0..3}.tar", "/tar/*.tar", "/tar"]


def refused_everywhere(root, *parts, **settings):
    for place in PLACES:
        with clear_error(f"{root}/tar", *parts):
            cl.data.from_tar(f"{root}{place}", **settings)
    with clear_error(f"{root}/tar", *parts):
        cl.data.load("tar", f"{root}/tar", **settings)


@pytest.mark.parametrize(
    "options",
    [GUEST, OWNER | {"secret": "made-up-and-wrong"}, {"anon": True}],
    ids=["no rights", "wrong secret", "anonymous"],
)
def test_missing_rights_are_named(options, url, server):
    options = {"endpoint_url": server.endpoint, **options}
    refused_everywhere(url, "is denied", "AWS_PROFILE", storage_options=options)


def test_missing_credentials_are_named(url, server):
    refused_everywhere(url, "no credentials", storage_options={"endpoint_url": server.endpoint})


@pytest.mark.parametrize("root", [f"s3://{BUCKET}/none", "s3://no-bucket"])
def test_a_missing_folder_or_bucket_is_named(root, proxy):
    refused_everywhere(root)


def test_a_missing_key_is_named_before_any_download(url, proxy):
    with clear_error(f"There is no {url}/tar/train-4.tar"):
        cl.data.from_tar(f"{url}/tar/train-{{0..4}}.tar")
    assert not proxy.downloads


def test_a_refused_connection_is_named():
    endpoint = f"{LOOPBACK}:{s3_server.free_ports(1)[0]}"
    options = {"endpoint_url": f"http://{endpoint}", **OWNER}
    refused_everywhere("s3://bucket", endpoint, "3 attempts", storage_options=options)
    refused_everywhere(f"http://{endpoint}", "3 attempts")


def test_a_damaged_shard_is_named_by_its_url(server, proxy):
    server.files.pipe(place := f"s3://{BUCKET}/damaged.tar", b"no tar")
    with clear_error(f"{place} is not a whole tar file"):
        cl.data.from_tar(place)


@pytest.mark.parametrize(
    ("place", "options", "problem"),
    [
        ("s4://bucket/a.tar", None, "cannot be opened"),
        ("simplecache::s3://bucket/a.tar", None, "chain of URLs"),
        ("s3://bucket/a.tar", {"endpoint": "x"}, "storage_options"),
    ],
)
def test_a_wrong_url_or_option_is_named(place, options, problem):
    with clear_error(place, problem):
        cl.data.from_tar(place, storage_options=options)


def test_a_web_servers_faults_are_retried_and_named_without_the_urls_secrets(web, caplog, cache):
    root = web.endpoint.replace("://", "://user:made-up-password@")
    web.faults = {TRAIN[0]: iter(["cut", "busy"]), TRAIN[1]: repeat("busy")}
    cl.data.from_tar(f"{root}/tar/{TRAIN[0]}?Signature=made-up")
    cl.data.from_tar(f"{root}/tar/{TRAIN[0]}?Signature=made-up-anew")
    assert web.downloads[TRAIN[0]] == 3
    for name, problem in (TRAIN[1], "503"), ("none.tar", "There is no"):
        with clear_error(f"/tar/{name}", problem):
            cl.data.from_tar(f"{root}/tar/{name}?Signature=made-up")
    assert "made-up" not in caplog.text
    assert not [p for p in cache.rglob("*") if p.is_file() and b"made-up" in p.read_bytes()]


def test_a_presigned_url_needs_no_credentials(url, server, disk):
    signed = server.files.sign(f"{url}/tar/{TRAIN[0]}")
    assert_same(cl.data.from_tar(signed), cl.data.from_tar(disk / "tar" / TRAIN[0]))


# The example


def uploaded_for_example(server, folder, count):
    for seed, name in enumerate([*TRAIN, "test-0.tar"]):
        write_tar(folder / name, samples(seed, count))
    return server.upload(folder, f"s3://{BUCKET}/example-{count}")


def test_the_example_learns(server, proxy, tmp_path, monkeypatch):
    place = uploaded_for_example(server, tmp_path / "tar", 60)
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), place, str(tmp_path / "run")])
    assert runpy.run_path(str(EXAMPLE))["results"].final_accuracy > 0.9


@pytest.mark.long
def test_the_example_ends_the_same_on_three_ranks_and_through_a_kill(
    server, proxy, tmp_path, monkeypatch
):
    place = uploaded_for_example(server, tmp_path / "tar", 180)
    run(*TORCHRUN, "--nproc-per-node=3", EXAMPLE, place, tmp_path / "three")
    assert list(proxy.downloads.values()) == [1] * 5
    run(sys.executable, EXAMPLE, place, tmp_path / "one")

    command = [sys.executable, EXAMPLE, place, tmp_path / "killed"]
    with subprocess.Popen(command) as process:
        while process.poll() is None and not list(tmp_path.glob("killed/checkpoints/[!.]*.pt")):
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL and not (tmp_path / "killed/model.pt").exists()
    monkeypatch.setenv("CLTOOLKIT_CACHE", str(tmp_path / "another node"))
    assert "Resuming from step" in run(*command)

    one, three, killed = (torch.load(tmp_path / n / "model.pt") for n in ("one", "three", "killed"))
    assert toys.distance(killed, one) == 0
    assert toys.distance(three, one) < 1e-12
