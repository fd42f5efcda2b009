"""A real S3 server, SeaweedFS, and a proxy that meddles with its answers. Both are on loopback."""

import http.client
import json
import socket
import subprocess
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import s3fs

LOOPBACK = "127.0.0.1"
WEED = Path(__file__).parents[2] / ".venv/seaweedfs/bin/weed"
REMEDY = "install micromamba, then make tools"
BUCKET = "data"
# The keys are made up. The server knows both identities, and gives the guest no rights.
OWNER = {"key": "made-up-owner", "secret": "made-up-secret-of-the-owner"}
GUEST = {"key": "made-up-guest", "secret": "made-up-secret-of-the-guest"}

_START_SECONDS = 60


def environment(endpoint, identity=OWNER):
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": identity["key"],
        "AWS_SECRET_ACCESS_KEY": identity["secret"],
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in held]


class Server:
    def __init__(self, port, process):
        self.port = port
        self.process = process
        self.endpoint = f"http://{LOOPBACK}:{port}"
        self.files = s3fs.S3FileSystem(
            endpoint_url=self.endpoint, use_listings_cache=False, skip_instance_cache=True, **OWNER
        )

    def upload(self, folder, url):
        for path in filter(Path.is_file, folder.rglob("*")):
            self.files.pipe_file(f"{url}/{path.relative_to(folder)}", path.read_bytes())
        return url

    def upload_in_parts(self, url, parts):
        bucket, key, _ = self.files.split_path(url)
        place = {"Bucket": bucket, "Key": key}
        place["UploadId"] = self.files.call_s3("create_multipart_upload", **place)["UploadId"]
        sent = []
        for number, part in enumerate(parts, 1):
            answer = self.files.call_s3("upload_part", PartNumber=number, Body=part, **place)
            sent.append({"PartNumber": number, "ETag": answer["ETag"]})
        self.files.call_s3("complete_multipart_upload", MultipartUpload={"Parts": sent}, **place)


@contextmanager
def serving():
    """Yield a server that has the empty bucket BUCKET."""
    with tempfile.TemporaryDirectory(prefix="s3-") as name:
        folder = Path(name)
        ports = free_ports(8)
        with (folder / "log").open("w") as log:
            # With no environment, it finds no keys, proxy or settings of this user.
            process = subprocess.Popen(
                _command(folder, ports), cwd=folder, env={}, stdout=log, stderr=log
            )
        try:
            server = Server(ports[0], process)
            _wait_for(server, folder / "log")
            server.files.call_s3("create_bucket", Bucket=BUCKET)
            yield server
        finally:
            process.kill()
            process.wait()


def _command(folder, ports):
    identities = [
        {
            "name": name,
            "credentials": [{"accessKey": keys["key"], "secretKey": keys["secret"]}],
            "actions": actions,
        }
        for name, keys, actions in [("owner", OWNER, ["Admin"]), ("guest", GUEST, [])]
    ]
    (folder / "identities.json").write_text(json.dumps({"identities": identities}))
    parts = "s3", "master", "volume", "filer"
    port_flags = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
    flags = dict(zip(port_flags, ports, strict=True)) | {
        "dir": folder,
        "ip": LOOPBACK,
        "ip.bind": LOOPBACK,
        "master.telemetry": "false",
        "master.telemetry.url": f"http://{LOOPBACK}:1",
        "master.peers": "none",  # so there is no election to wait for
        "master.volumeSizeLimitMB": 1024,
        "volume.max": 32,
        "volume.minFreeSpace": 0,
        "filer.localSocket": folder / "filer.sock",
        "s3": "true",
        "s3.config": folder / "identities.json",
        "s3.iam": "false",
        "s3.localSocket": folder / "s3.sock",
        "s3.port.iceberg": 0,
    }
    return [WEED, "server", *(f"-{name}={value}" for name, value in flags.items())]


def _wait_for(server, log):
    deadline = time.monotonic() + _START_SECONDS
    while server.process.poll() is None and time.monotonic() < deadline:
        with suppress(ConnectionError), socket.create_connection((LOOPBACK, server.port)):
            return
        time.sleep(0.05)
    raise RuntimeError(f"SeaweedFS has not started:\n{log.read_text()[-3000:]}")


class Proxy(ThreadingHTTPServer):
    """Passes HEAD and GET on to a port. It counts downloads, and spoils them on request.

    `faults` maps a file's name to an iterator of what befalls its next downloads: "cut", "corrupt"
    or "busy". With `is_down`, every connection is closed unanswered. `etags` maps a file's name to
    the ETag that it gets in place of the server's.
    """

    request_queue_size = 64

    def __init__(self, port):
        super().__init__((LOOPBACK, 0), _Relay)
        self.target = port
        self.endpoint = f"http://{LOOPBACK}:{self.server_port}"
        self.downloads = Counter()
        self.listings = 0
        self.faults = {}
        self.etags = {}
        self.is_down = False
        self.lock = threading.Lock()


class _Relay(BaseHTTPRequestHandler):
    def do_GET(self):
        proxy = self.server
        if proxy.is_down:
            return
        target = http.client.HTTPConnection(LOOPBACK, proxy.target)
        target.request(self.command, self.path, headers=self.headers)  # Host is signed, and stays
        answer = target.getresponse()
        body = answer.read()
        target.close()
        name = unquote(urlsplit(self.path).path).rpartition("/")[2]
        fault = self._count(name) if self.command == "GET" and answer.status < 300 else None
        if fault == "busy":
            self.send_error(503)
            return
        self.send_response_only(answer.status)
        own = {"connection": "close", "transfer-encoding": None}
        own |= {"etag": f'"{proxy.etags[name]}"'} if name in proxy.etags else {}
        for header, value in ({k.lower(): v for k, v in answer.getheaders()} | own).items():
            if value is not None:
                self.send_header(header, value)
        self.end_headers()
        if fault == "corrupt":
            body = bytearray(body)
            body[len(body) // 2] ^= 1
        with suppress(ConnectionError):
            self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

    do_HEAD = do_GET

    def _count(self, name):
        """Count this request, and return the fault that is due."""
        proxy = self.server
        with proxy.lock:
            if "list-type" in self.path or not name:
                proxy.listings += 1
                return None
            proxy.downloads[name] += 1
            return next(proxy.faults.get(name, iter(())), None)

    def log_message(self, *_):
        pass


@contextmanager
def in_background(server):
    """Yield an HTTP server while a thread runs it."""
    with server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
