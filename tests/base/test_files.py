import fcntl
import multiprocessing
import os
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from cltoolkit.base import files, leases, mounts

FORK = multiprocessing.get_context("fork")


def is_free(lock):
    """Whether another process, such as a job of version 0.1, gets the lock."""

    def take():
        with lock.open("a") as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os._exit(1)

    other = FORK.Process(target=take)
    other.start()
    other.join()
    return other.exitcode == 0


def test_a_lock_outlasts_a_copy_of_its_folder_and_the_end_of_a_forked_child(tmp_path):
    lock = tmp_path / "run/.lock"
    with files.locked(lock):
        shutil.copytree(lock.parent, tmp_path / "backup")
        assert not is_free(lock) and not is_free(lock)
    assert is_free(lock)


def test_a_forked_worker_does_not_keep_the_lock_of_its_killed_parent(tmp_path):
    lock, workers = tmp_path / "lock", FORK.SimpleQueue()

    def hold():
        with files.locked(lock):
            if os.fork() == 0:
                workers.put(os.getpid())
            time.sleep(600)

    parent = FORK.Process(target=hold)
    parent.start()
    worker = workers.get()
    try:
        assert not is_free(lock)
        parent.kill()
        os.waitpid(parent.pid, 0)
        assert is_free(lock)
    finally:
        os.kill(worker, signal.SIGKILL)


def test_a_lock_keeps_out_other_threads_and_never_waits_for_its_own(tmp_path):
    def take(patience):
        with files.locked(tmp_path / "lock", patience):
            pass

    with ThreadPoolExecutor(1) as pool:
        with files.locked(tmp_path / "lock"):
            assert isinstance(pool.submit(take, 0).exception(), TimeoutError)
            with pytest.raises(TimeoutError):
                take(float("inf"))
            assert not is_free(tmp_path / "lock")
            waiting = pool.submit(take, float("inf"))
        waiting.result()


@pytest.mark.parametrize(
    ("config", "option", "is_local"),
    [
        ("tuneUseGlobalFileLocks = false", "rw", True),
        ("# tuneUseGlobalFileLocks = true", "rw", True),
        ("tuneUseGlobalFileLocks        = true", "rw", False),
        ("tuneUseGlobalFileLocks = false", "tuneUseGlobalFileLocks=1", False),
    ],
)
def test_beegfs_shares_locks_only_if_its_client_is_told_to(
    config, option, is_local, tmp_path, monkeypatch
):
    (tmp_path / "client.conf").write_text(f"connMgmtdPortTCP = 8008\n{config}\n")
    mount = f"beegfs_nodev {tmp_path} beegfs {option},cfgFile={tmp_path}/client.conf 0 0\n"
    (tmp_path / "mounts").write_text(mount)
    monkeypatch.setattr(mounts, "MOUNTS", tmp_path / "mounts")
    assert (mounts.node_local_locks(tmp_path) is not None) == is_local


@pytest.mark.parametrize(
    ("kind", "option", "is_local"),
    [
        ("lustre", "localflock", True),
        ("nfs", "nolock", True),
        ("nfs4", "local_lock=all", True),
        ("nfs4", "local_lock=posix", True),
        ("nfs4", "local_lock=flock", False),
        ("lustre", "flock", False),
    ],
)
def test_a_lock_on_a_mount_with_node_local_locks_takes_a_lease(
    kind, option, is_local, tmp_path, monkeypatch
):
    (tmp_path / "mounts").write_text(
        "old:/ / nfs rw,nolock 0 0\n"
        f"server:/ {tmp_path}/my\\040scratch {kind} rw,{option},hard 0 0\n"
        f"old:/ {tmp_path}/my nfs rw,nolock 0 0\n"
    )
    monkeypatch.setattr(mounts, "MOUNTS", tmp_path / "mounts")
    (tmp_path / "my scratch").mkdir()
    (tmp_path / "link").symlink_to("my scratch")
    with files.locked(tmp_path / "link/lock"):
        assert (tmp_path / "link/lock.lease").exists() == is_local
    assert not (tmp_path / "link/lock.lease").exists()


def test_another_nodes_lease_keeps_us_out_until_it_is_no_longer_renewed(tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "RENEWAL_SECONDS", 0.02)
    lease = tmp_path / "lease"
    with leases.leased(lease, 0):
        monkeypatch.setattr("socket.gethostname", lambda: "another")
        with pytest.raises(TimeoutError), leases.leased(lease, 0):
            pass
    lease.write_text("killed 0")
    monkeypatch.setattr(leases, "DEAD_SECONDS", 0.1)
    with leases.leased(lease, 0):
        assert lease.read_text().startswith("another ")


def test_a_holder_whose_lease_was_taken_ends_and_leaves_it(tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "RENEWAL_SECONDS", 0.02)
    lease = tmp_path / "lease"

    def hold():
        with leases.leased(lease, 0):
            (tmp_path / "new").write_text("another 0")
            (tmp_path / "new").replace(lease)
            time.sleep(30)

    holder = FORK.Process(target=hold)
    holder.start()
    holder.join()
    assert holder.exitcode == -9 and lease.read_text() == "another 0"


def test_another_nodes_partial_file_is_removed_only_once_it_is_abandoned(tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "first")
    with files.replacing(tmp_path / "segment") as live:
        live.write_text("whole")
        abandoned = live.with_name(live.name.replace("segment", "older"))
        abandoned.touch()
        os.utime(abandoned, (time.time() - 7200,) * 2)
        monkeypatch.setattr(socket, "gethostname", lambda: "second")
        files.remove_partial_files(tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"segment": "whole"}
