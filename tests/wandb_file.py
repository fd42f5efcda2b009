"""Reads back what the real wandb client wrote to its offline files."""

import json
import struct
import zlib
from pathlib import Path

from wandb.proto.wandb_internal_pb2 import Record

FILE_HEADER, BLOCK = 7, 32768
CHUNK_HEADER = struct.Struct("<IHB")  # checksum, length, kind
WHOLE, LAST = 1, 4  # the kinds of chunk that end a record


def files(folder):
    return sorted(Path(folder).glob("**/offline-run-*/*.wandb"))


def records(path):
    """The records of one file, up to where a kill may have cut it."""
    data, offset, pending = path.read_bytes(), FILE_HEADER, b""
    while True:
        if -offset % BLOCK < CHUNK_HEADER.size:
            offset += -offset % BLOCK
        if offset + CHUNK_HEADER.size > len(data):
            return
        checksum, length, kind = CHUNK_HEADER.unpack_from(data, offset)
        offset += CHUNK_HEADER.size + length
        chunk = data[offset - length : offset]
        if zlib.crc32(bytes([kind]) + chunk) != checksum:
            return
        pending += chunk
        if kind in (WHOLE, LAST):
            yield Record.FromString(pending)
            pending = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def _all(folder, kind):
    found = (record for path in files(folder) for record in records(path))
    return [getattr(record, kind) for record in found if record.HasField(kind)]


def rows(folder):
    """The history rows of every offline file below `folder`, with wandb's own keys (`_step`)."""
    return [values(history.item) for history in _all(folder, "history")]


def runs(folder):
    """The record that opens each file. It has `run_id`, `project`, `run_group` and `config`."""
    return _all(folder, "run")
