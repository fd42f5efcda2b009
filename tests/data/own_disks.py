"""Small and read-only disks that exist for one child process only."""

import ctypes
import multiprocessing
import os
import traceback
from pathlib import Path

import torch

from tests.parts import require

_NEW_USER, _NEW_MOUNTS = 0x10000000, 0x00020000
_READ_ONLY, _REMOUNT, _ALL_PRIVATE = 1, 32, 0x44000
_libc = ctypes.CDLL(None, use_errno=True)


def with_own_mounts(test):
    """Run `test` in a forked process with a mount table of its own, and fail if it does."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def child():
        try:
            _enter_namespaces()
        except OSError:
            return sender.send(None)
        torch.set_num_threads(1)  # the parent's OpenMP threads are not here
        try:
            test()
        except BaseException:
            return sender.send(traceback.format_exc())
        return sender.send("")

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    sender.close()
    try:
        failure = receiver.recv()
    finally:
        process.kill()
        process.join()
    require(failure is not None, "allow unprivileged user namespaces (check: unshare -rm true)")
    assert not failure, failure


def mount_disk(folder, megabytes):
    _check(_libc.mount(b"tmpfs", os.fsencode(folder), b"tmpfs", 0, f"size={megabytes}m".encode()))


def make_read_only(folder):
    """`folder` is one that `mount_disk` made."""
    _check(_libc.mount(None, os.fsencode(folder), None, _REMOUNT | _READ_ONLY, None))


def _enter_namespaces():
    user, group = os.getuid(), os.getgid()
    _check(_libc.unshare(_NEW_MOUNTS | (_NEW_USER if user else 0)))
    _check(_libc.mount(None, b"/", None, _ALL_PRIVATE, None))
    if user == 0:
        return
    for name, text in (
        ("setgroups", "deny"),
        ("uid_map", f"0 {user} 1"),
        ("gid_map", f"0 {group} 1"),
    ):
        Path("/proc/self", name).write_text(text)


def _check(status):
    if status:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
