"""Detect filesystems whose locks are local to each node, from /proc/mounts."""

import os
import re
from pathlib import Path

MOUNTS = Path("/proc/mounts")
# NFS's and Lustre's. With local_lock=flock, the record locks that we take still reach the server.
_NODE_LOCAL = ("nolock", "local_lock=all", "local_lock=posix", "localflock")
_BEEGFS_CONFIG = "/etc/beegfs/beegfs-client.conf"
_BEEGFS_KEY = "tuneUseGlobalFileLocks"


def node_local_locks(folder: Path) -> tuple[Path, str] | None:
    """Return the mount point and its option, if locks in `folder` are local to each node."""
    if not MOUNTS.exists():
        return None
    mounted: dict[Path, tuple[bytes, list[str]]] = {}
    for line in MOUNTS.read_bytes().splitlines():  # a later mount hides an earlier one
        _, escaped, kind, listed, *_ = line.split(b" ")
        point = re.sub(rb"\\([0-7]{3})", lambda octal: bytes([int(octal[1], 8)]), escaped)
        mounted[Path(os.fsdecode(point))] = kind, os.fsdecode(listed).split(",")
    real = folder.resolve()
    for path in (real, *real.parents):
        if path in mounted:
            kind, options = mounted[path]
            if kind == b"beegfs":
                return None if _beegfs_shares_locks(options) else (path, f"{_BEEGFS_KEY} = false")
            found = [option for option in _NODE_LOCAL if option in options]
            return (path, found[0]) if found else None
    return None


def _beegfs_shares_locks(options: list[str]) -> bool:
    """Return whether the BeeGFS client is configured for global locks."""
    named = dict(option.split("=", 1) for option in options if "=" in option)
    try:
        config = Path(named.get("cfgFile", _BEEGFS_CONFIG)).read_text(errors="replace")
    except OSError:  # a container hides it
        config = ""
    values = re.findall(rf"^\s*{_BEEGFS_KEY}\s*=\s*(\w+)", config, re.MULTILINE)
    return named.get(_BEEGFS_KEY, values[-1] if values else "false") in ("true", "1")
