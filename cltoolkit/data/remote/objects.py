"""Lists and downloads objects, with retries, a check of their contents, and clear errors."""

import hashlib
import os
import re
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from cltoolkit.base import heartbeat, secrets
from cltoolkit.base.console import log
from cltoolkit.base.errors import InputError

Value = TypeVar("Value")

RETRY_SECONDS = (0.5, 2.0, 8.0)  # the wait before each further attempt

_BLOCK_BYTES = 2**23
_CONNECT_SECONDS = 5
_READ_SECONDS = 15  # without a byte
# What filesystems call the part of an object's description that changes with its contents.
_VERSION_KEYS = (
    *("ETag", "etag", "md5Hash", "blob_id"),
    *("LastModified", "Last-Modified", "last_modified", "mtime", "created"),
)
# Some servers give all multipart uploads this ETag, the MD5 sum of nothing, with a count.
_CONSTANT_ETAG = "d41d8cd98f00b204e9800998ecf8427e-"
_NO_CREDENTIALS = ("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound")

# A forked loader worker must not collect its parent's filesystems. It would close their shared
# sockets, after waiting a second for each on a thread that the fork has not copied.
_filesystems: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_kept_in_forks: list[Any] = []
os.register_at_fork(
    before=lambda: _kept_in_forks.extend(reference() for reference in _filesystems.valuerefs()),
    after_in_parent=_kept_in_forks.clear,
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


class _Cancelled(BaseException):
    """Nobody waits for this download any more."""


def is_url(location: Any) -> bool:
    return isinstance(location, str) and re.match(r"[a-z][a-z0-9+]*(://|::)", location) is not None


def without_query(url: str) -> str:
    return url.partition("?")[0] if url.startswith("http") else url


def shown(url: str) -> str:
    """Return a URL for messages and files, without the password or the signature in it."""
    return secrets.masked(without_query(url))


def server_of(url: str) -> str:
    """Return the protocol with the bucket or host, as in s3://bucket."""
    protocol, _, rest = url.partition("://")
    return f"{protocol}://{rest.partition('/')[0]}"


def open_store(url: str, storage_options: Mapping[str, Any] | None) -> "ObjectStore":
    protocol = url.partition("://")[0]
    if "::" in protocol or ("::" in url and not protocol.startswith("http")):
        raise InputError(
            f"{shown(url)} is a chain of URLs. Give the plain URL of the files, such as "
            "s3://bucket/a.tar. They are cached already."
        )
    kinds = {"s3": _S3Store, "s3a": _S3Store, "http": _HttpStore, "https": _HttpStore}
    return kinds.get(protocol, ObjectStore)(url, storage_options or {})


class ObjectStore:
    """Any fsspec filesystem. A download from it is checked by its size."""

    _RIGHTS = "Check your credentials, and storage_options."

    def __init__(self, url: str, storage_options: Mapping[str, Any]) -> None:
        try:
            self._files = self._filesystem(url, dict(storage_options))
        except ImportError as error:
            remedy = "Run: pip install s3fs" if url.startswith("s3") else f"{error}."
            raise InputError(f"Reading {shown(url)} needs a further package. {remedy}") from None
        except (OSError, TypeError, ValueError) as error:
            raise InputError(
                f"{shown(url)} cannot be opened: {_reason(error)}. Check the URL and "
                "storage_options."
            ) from None
        _filesystems[id(self._files)] = self._files

    def describe(self, url: str) -> RemoteFile | None:
        """Return the file at `url`, or None if that is a folder."""
        info = self._retried(url, lambda: self._files.info(url))
        return None if self._is_folder(info) else _described(url, info)

    def matches(self, folder: str, pattern: str) -> list[RemoteFile]:
        """Return the files that a glob finds in `folder`, sorted."""
        folder = folder.removesuffix("/")
        url = f"{folder}/{pattern}"
        found = self._retried(url, lambda: self._files.glob(url, detail=True))
        parent = self._files._strip_protocol(f"{folder}/").rstrip("/")  # as the listing has it
        files = []
        for path, info in sorted(found.items()):
            if not self._is_folder(info):
                url = f"{folder}/{path.removeprefix(parent).lstrip('/')}"
                files.append(_described(url, info) if info.get("size") else self.describe(url))
        return [file for file in files if file is not None]

    def download(self, file: RemoteFile, path: Path, is_cancelled: threading.Event) -> None:
        self._retried(file.url, lambda: self._download(file, path, is_cancelled), is_cancelled)

    def _download(self, file: RemoteFile, path: Path, is_cancelled: threading.Event) -> None:
        with _local(path):
            path.write_bytes(b"")
        with closing(self._blocks(file)) as blocks:
            for block in blocks:
                if is_cancelled.is_set():
                    raise _Cancelled
                with _local(path), path.open("ab") as target:
                    target.write(block)
                heartbeat.beat()
        if (size := path.stat().st_size) != file.size:
            raise _CorruptError(f"{size:,} bytes arrived, and it has {file.size:,}")

    def _filesystem(self, url: str, options: dict[str, Any]) -> Any:
        import fsspec

        return fsspec.url_to_fs(url, **options | {"skip_instance_cache": True})[0]

    def _is_folder(self, info: Mapping[str, Any]) -> bool:
        return info["type"] == "directory"

    def _open(self, url: str) -> Any:
        return self._files.open(url, "rb", cache_type="none")

    def _blocks(self, file: RemoteFile) -> Generator[bytes, None, None]:
        with self._open(file.url) as source:
            while block := source.read(_BLOCK_BYTES):
                yield block

    def _retried(
        self, url: str, request: Callable[[], Value], is_cancelled: threading.Event | None = None
    ) -> Value:
        """Each library behind fsspec has its own errors, so all but the hopeless are retried."""
        waits = list(RETRY_SECONDS)
        while True:
            try:
                return request()
            except InputError:
                raise
            except Exception as error:
                cause = self._cause(error)
            self._raise_if_hopeless(url, cause)
            if not waits:
                raise InputError(
                    f"{shown(url)} could not be fetched in {len(RETRY_SECONDS) + 1} attempts: "
                    f"{_reason(cause)}. Check the connection and the endpoint, and run the same "
                    "command again. Finished downloads and checkpoints are kept."
                )
            log.info(f"Fetching {shown(url)} again in {waits[0]:g} s: {_reason(cause)}")
            heartbeat.beat()
            if (is_cancelled or threading.Event()).wait(waits.pop(0)):
                raise _Cancelled

    def _cause(self, error: Exception) -> BaseException:
        return error

    def _raise_if_hopeless(self, url: str, error: BaseException) -> None:
        status = getattr(error, "status", None)
        if isinstance(error, PermissionError) or status in (401, 403):
            raise InputError(f"Access to {shown(url)} is denied. {self._RIGHTS}")
        if type(error).__name__ in _NO_CREDENTIALS:
            raise InputError(f"There are no credentials for {shown(url)}. {self._RIGHTS}")
        if isinstance(error, FileNotFoundError) or status == 404:
            raise InputError(f"There is no {shown(url)}. Check the bucket and the key.")
        if isinstance(error, TypeError):  # some filesystems look at their options only now
            raise InputError(
                f"{shown(url)} cannot be opened: {_reason(error)}. Check storage_options."
            )


class _HttpStore(ObjectStore):
    """A web server. Its folders are pages of links."""

    _RIGHTS = "If the URL is signed, it may have expired. Headers go in storage_options."

    def _filesystem(self, url: str, options: dict[str, Any]) -> Any:
        from aiohttp import ClientTimeout

        # By default, aiohttp ends any download that takes five minutes.
        timeout = ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=_READ_SECONDS)
        options["client_kwargs"] = {"timeout": timeout} | options.get("client_kwargs", {})
        return super()._filesystem(url, options)

    def _is_folder(self, info: Mapping[str, Any]) -> bool:
        return super()._is_folder(info) or info.get("mimetype") == "text/html"

    def _open(self, url: str) -> Any:
        return self._files.open(url, "rb", block_size=0)  # one request, with no ranges

    def _cause(self, error: Exception) -> BaseException:
        """Return the real error, since fsspec reports each as a missing file."""
        return (error.__cause__ if isinstance(error, FileNotFoundError) else None) or error


class _S3Store(ObjectStore):
    """S3, or a server with its API. A download is checked against the MD5 sums in its ETag."""

    _RIGHTS = (
        "Check your credentials, such as AWS_PROFILE, or AWS_ACCESS_KEY_ID and "
        'AWS_SECRET_ACCESS_KEY. For a public bucket, pass storage_options={"anon": True}, or set '
        "FSSPEC_S3_ANON=true."
    )

    def _filesystem(self, url: str, options: dict[str, Any]) -> Any:
        # The retries of botocore and of s3fs would multiply ours.
        once = {"retries": {"max_attempts": 0}}
        options["config_kwargs"] = once | options.get("config_kwargs", {})
        files = super()._filesystem(url, {"use_listings_cache": False} | options)
        files.retries = 1
        return files

    def _blocks(self, file: RemoteFile) -> Generator[bytes, None, None]:
        """Read an object in the parts of its upload, since its ETag is made of their sums."""
        etag = re.fullmatch(r"[0-9a-f]{32}(?:-(\d+))?", file.version)
        count = int(etag[1]) if etag and etag[1] else 0
        sums = []
        for part in [{"PartNumber": n + 1} for n in range(count)] or [{}]:
            digest = hashlib.md5(usedforsecurity=False)
            with self._response(file, part) as response:
                while block := self._read(response["Body"]):
                    digest.update(block)
                    yield block
            sums.append(digest.digest())
            if count > 1 and response["ContentLength"] == file.size:
                return  # the server ignores PartNumber, so the sums cannot be checked
        found = sums[0].hex()
        if count:
            found = f"{hashlib.md5(b''.join(sums), usedforsecurity=False).hexdigest()}-{count}"
        if etag and found != file.version and _has_md5_etag(file, response):
            raise _CorruptError("what arrived does not match the server's checksum")

    @contextmanager
    def _response(self, file: RemoteFile, part: Mapping[str, int]) -> Iterator[Any]:
        bucket, key, _ = self._files.split_path(file.url)
        request = {"Bucket": bucket, "Key": key, **part, **self._files.req_kw}
        response = self._files.call_s3("get_object", **request)
        try:
            if _version_in(response, ["ETag"]) not in (None, file.version):
                raise InputError(
                    f"{shown(file.url)} has been replaced since it was listed. Run the same "
                    "command again, to read the new one."
                )
            yield response
        finally:
            self._files.loop.call_soon_threadsafe(response["Body"].close)

    def _read(self, body: Any) -> bytes:
        from fsspec.asyn import sync

        async def block() -> bytes:
            pieces = []
            left = _BLOCK_BYTES
            while left and (piece := await body.read(left)):
                pieces.append(piece)
                left -= len(piece)
            return b"".join(pieces)

        return sync(self._files.loop, block)


def _has_md5_etag(file: RemoteFile, response: Mapping[str, Any]) -> bool:
    """Return False in a directory bucket, and for objects under KMS or the customer's own key."""
    return not (
        server_of(file.url).endswith("--x-s3")
        or "kms" in response.get("ServerSideEncryption", "")
        or "SSECustomerAlgorithm" in response
    )


def _described(url: str, info: Mapping[str, Any]) -> RemoteFile:
    if info.get("size") is None:
        raise InputError(f"The server does not tell the size of {shown(url)}. Download it first.")
    # Without a version, no earlier download can be known to be the same file.
    return RemoteFile(url, info["size"], _version_in(info, _VERSION_KEYS) or os.urandom(8).hex())


def _version_in(info: Mapping[str, Any], keys: Iterable[str]) -> str | None:
    values = (str(info.get(key) or "").strip('"') for key in keys)
    return next((one for one in values if one and not one.startswith(_CONSTANT_ETAG)), None)


def _reason(error: BaseException) -> str:
    """Return a library's message on one line, without the queries and passwords of its URLs."""
    text = re.sub(r"""(://[^\s?]*)\?[^\s"']*""", r"\1", " ".join(str(error).split()))
    return secrets.masked(text.rstrip(".")) or type(error).__name__


@contextmanager
def _local(path: Path) -> Iterator[None]:
    """Raise a fault of this node's own disk as an error that is not retried."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"A download cannot be written in {path.parents[1]}: {error.strerror}. Set "
            "download_dir (loader.stage_dir in a config) to a writable folder with enough space."
        ) from None
