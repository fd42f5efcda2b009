"""Lists and downloads objects, with retries, a check of their contents, and clear errors."""

import hashlib
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from cltoolkit.base import heartbeat, secrets
from cltoolkit.base.console import log
from cltoolkit.base.errors import InputError

Value = TypeVar("Value")

RETRY_SECONDS = (0.5, 2.0, 8.0)  # the wait before each further attempt

_BLOCK_BYTES = 2**24
# What filesystems call the part of an object's description that changes with its contents.
_VERSION_KEYS = (
    *("ETag", "etag", "md5Hash", "blob_id"),
    *("LastModified", "Last-Modified", "last_modified", "mtime", "created"),
)
_RIGHTS = (
    "Check your credentials, such as AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. "
    'For a public bucket, pass storage_options={"anon": True}, or set FSSPEC_S3_ANON=true.'
)


class RemoteFile(NamedTuple):
    url: str
    size: int
    version: str

    @property
    def name(self) -> str:
        return without_query(self.url).rpartition("/")[2]


class _CorruptError(Exception):
    """A download is not what the server has described."""


def is_url(location: Any) -> bool:
    return isinstance(location, str) and re.match(r"[a-z][a-z0-9+]*(://|::)", location) is not None


def without_query(url: str) -> str:
    return url.partition("?")[0] if url.startswith("http") else url


def shown(url: str) -> str:
    """Return a URL for messages and files, without the password or the signature in it."""
    return secrets.masked(without_query(url))


class ObjectStore:
    """The filesystem that a URL is on."""

    def __init__(self, url: str, storage_options: Mapping[str, Any] | None) -> None:
        import fsspec

        options = dict(storage_options or {})
        if url.startswith(("s3://", "s3a://")):  # the client's own retries would multiply ours
            once = {"retries": {"max_attempts": 0}}
            options["config_kwargs"] = once | options.get("config_kwargs", {})
        try:
            self._files, _ = fsspec.url_to_fs(url, skip_instance_cache=True, **options)
        except ImportError as error:
            remedy = "Run: pip install s3fs" if url.startswith("s3") else f"{error}."
            raise InputError(f"Reading {shown(url)} needs a further package. {remedy}") from None
        except (TypeError, ValueError) as error:
            raise InputError(
                f"{shown(url)} cannot be opened: {error}. Check the URL and storage_options."
            ) from None
        self._is_s3 = "s3" in self._files.protocol
        if self._is_s3:
            self._files.retries = 1

    def describe(self, url: str) -> RemoteFile | None:
        """Return the file at `url`, or None if that is a folder."""
        info = _retried(url, lambda: self._files.info(url))
        return None if info["type"] == "directory" else _described(url, info)

    def matches(self, pattern: str) -> list[RemoteFile]:
        """Return the files that a glob finds, sorted."""
        found = _retried(pattern, lambda: self._files.glob(pattern, detail=True))
        own = self._files._strip_protocol(pattern)
        prefix = (
            pattern.removesuffix(own) if pattern.endswith(own) else pattern.partition("/")[0] + "//"
        )
        files = (item for item in sorted(found.items()) if item[1]["type"] != "directory")
        described = (
            _described(prefix + path, info) if info.get("size") else self.describe(prefix + path)
            for path, info in files
        )
        return [file for file in described if file is not None]

    def download(self, file: RemoteFile, path: Path, is_cancelled: threading.Event) -> None:
        _retried(file.url, lambda: self._download(file, path, is_cancelled), is_cancelled)

    def _download(self, file: RemoteFile, path: Path, is_cancelled: threading.Event) -> None:
        # With these, a file is one request, or one for each block, and none is held in memory.
        how = {"block_size": 0} if file.url.startswith("http") else {"cache_type": "none"}
        with self._files.open(file.url, "rb", **how) as source:
            with _local(path):
                target = path.open("wb", buffering=0)
            with target:
                while (block := source.read(_BLOCK_BYTES)) and not is_cancelled.is_set():
                    with _local(path):
                        target.write(block)
                    heartbeat.beat()
        if (size := path.stat().st_size) != file.size:
            raise _CorruptError(f"{size:,} of its {file.size:,} bytes arrived")
        part_bytes = self._md5_part_bytes(file) if self._is_s3 else None
        if part_bytes is not None and _etag_of(path, part_bytes, file) != file.version:
            raise _CorruptError("what arrived does not match the server's checksum")

    def _md5_part_bytes(self, file: RemoteFile) -> int | None:
        """Return the size of the parts whose MD5 sums make up an object's ETag, if they do."""
        bucket, key, _ = self._files.split_path(file.url)
        etag = re.fullmatch(r"[0-9a-f]{32}(?:-(\d+))?", file.version)
        if etag is None or bucket.endswith("--x-s3"):  # a directory bucket's are random
            return None

        def head(**part: int) -> Any:
            return self._files.call_s3("head_object", Bucket=bucket, Key=key, **part)

        found = head()
        if "kms" in found.get("ServerSideEncryption", "") or "SSECustomerAlgorithm" in found:
            return None
        if etag[1] is None:
            return max(file.size, 1)
        count = int(etag[1])
        first, last = (head(PartNumber=number) for number in (1, count))
        has_equal_parts = first["ContentLength"] * (count - 1) + last["ContentLength"] == file.size
        return first["ContentLength"] if has_equal_parts and "PartsCount" in first else None


def _described(url: str, info: Mapping[str, Any]) -> RemoteFile:
    if info.get("size") is None:
        raise InputError(f"The server does not tell the size of {shown(url)}. Download it first.")
    # Without a version, no earlier download can be known to be the same file.
    version = next((info[key] for key in _VERSION_KEYS if info.get(key)), os.urandom(8).hex())
    return RemoteFile(url, info["size"], str(version).strip('"'))


def _etag_of(path: Path, part_bytes: int, file: RemoteFile) -> str:
    sums = []
    with path.open("rb") as local:
        for _ in range(0, max(file.size, 1), part_bytes):
            digest = hashlib.md5(usedforsecurity=False)
            for start in range(0, part_bytes, _BLOCK_BYTES):
                digest.update(local.read(min(_BLOCK_BYTES, part_bytes - start)))
                heartbeat.beat()
            sums.append(digest.digest())
    if "-" not in file.version:
        return sums[0].hex()
    return f"{hashlib.md5(b''.join(sums), usedforsecurity=False).hexdigest()}-{len(sums)}"


@contextmanager
def _local(path: Path) -> Iterator[None]:
    """This node's own disk is not tried again."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"A download cannot be written in {path.parents[1]}: {error.strerror}. Set "
            "download_dir (loader.stage_dir in a config) to a writable folder with enough space."
        ) from None


def _retried(
    url: str, request: Callable[[], Value], is_cancelled: threading.Event | None = None
) -> Value:
    """Each library behind fsspec has errors of its own, so all but the hopeless are tried again."""
    for wait in (*RETRY_SECONDS, None):
        try:
            return request()
        except InputError:
            raise
        except Exception as error:
            _raise_if_hopeless(url, error)
            reason = secrets.masked(
                " ".join(str(error).split()).replace(url, shown(url)).rstrip(".")
            )
            if wait is None or (is_cancelled is not None and is_cancelled.is_set()):
                raise InputError(
                    f"{shown(url)} could not be fetched in {len(RETRY_SECONDS) + 1} attempts: "
                    f"{reason or type(error).__name__}. Check the connection and the endpoint, and "
                    "run the same command again. Finished downloads and checkpoints are kept."
                ) from None
            log.info(f"Fetching {shown(url)} again in {wait:g} s: {reason}")
            heartbeat.beat()
            time.sleep(wait)
    raise AssertionError


def _raise_if_hopeless(url: str, error: Exception) -> None:
    cause = error.__cause__ if url.startswith("http") else None  # fsspec calls all "not found"
    status = getattr(cause or error, "status", None)
    if isinstance(error, PermissionError) or status in (401, 403):
        raise InputError(f"Access to {shown(url)} is denied. {_RIGHTS}") from None
    if type(error).__name__ in ("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound"):
        raise InputError(f"There are no credentials for {shown(url)}. {_RIGHTS}") from None
    if isinstance(error, FileNotFoundError) and (cause is None or status == 404):
        raise InputError(f"There is no {shown(url)}. Check the bucket and the key.") from None
