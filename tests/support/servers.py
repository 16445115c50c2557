"""Real servers on loopback: a web server that can misbehave and play the Hub or a bucket, and SeaweedFS for S3."""

import hashlib
import json
import math
import os
import re
import secrets
import shutil
import socket
import struct
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

from tests.support.making import ROOT

COMMIT = "c0ffee" + "0" * 34
WEED = shutil.which("weed", path=f"{ROOT}/.venv/seaweedfs/bin:{os.environ['PATH']}")


class WebServer(ThreadingHTTPServer):
    """Serves `folder` by range under /files, as the Hub's org/model at `commit`, and as s3://models/moe.

    As the Hub, it redirects weights to `cdn` if there is one, and small files to another path of its own. An address
    is signed for the range that it was asked with, and expires when the CDN's `signature` changes.
    """

    daemon_threads, request_queue_size = True, 256

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.url = Path(folder), f"http://127.0.0.1:{self.server_port}"
        self.delay, self.token, self.cdn, self.signature = 0, None, None, "signature-1"
        self.commit, self.older, self.knows_head = COMMIT, {}, True
        self.fault = lambda name: None
        self.refusal = lambda path: None
        """Gives a status and headers for any request, or "reset"."""
        self.limits, self._windows = {"api": (500, 300), "resolvers": (3000, 300)}, {}
        """For "api" and "resolvers", how many requests are allowed in how many seconds."""
        self.used_by_others = 0
        """How much of the first window is gone already."""
        self.markers, self.statuses = [], []
        self.requests, self.sent, self.running, self.most_at_once = [], 0, 0, 0
        self.lock, self.over = threading.Lock(), threading.Event()

    def asked(self, part):
        return [path for path, _ in self.requests if part in path]

    def push(self, folder, commit):
        self.older[self.commit] = self.folder
        self.folder, self.commit = Path(folder), commit

    def seconds_barred(self, kind):
        with self.lock:
            (allowed, seconds), now = self.limits[kind], time.monotonic()
            end, used = self._windows.get(kind, (now + seconds, self.used_by_others))
            end, used = self._windows[kind] = (end, used + 1) if now < end else (now + seconds, 1)
        return math.ceil(end - now) if used > allowed else 0

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), OSError):
            super().handle_error(request, address)


@contextmanager
def web_server(folder):
    with WebServer(folder) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.over.set()
            server.shutdown()
            thread.join()


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *args):
        pass

    def do_GET(self):
        server = self.server
        with server.lock:
            server.requests.append((self.path, self.headers.get("Authorization")))
            server.running += 1
            server.most_at_once = max(server.most_at_once, server.running)
        time.sleep(server.delay)
        with server.lock:
            server.running -= 1
        self._answer(unquote(urlsplit(self.path).path))

    do_HEAD = do_GET

    def _answer(self, path):
        server, query = self.server, parse_qs(urlsplit(self.path).query, keep_blank_values=True)
        if refusal := server.refusal(path):
            return self._reset() if refusal == "reset" else self._reply(refusal[0], headers=refusal[1])
        if server.token and self.headers.get("Authorization") != f"Bearer {server.token}":
            return self._reply(401, headers={"X-Error-Code": "RepoNotFound"})
        if path == "/models":
            return self._reply(200, _bucket_listing(server, query["prefix"][0]))
        if match := re.fullmatch("/(files|signed|models/moe)/(.+)", path):
            if match[1] == "signed" and server.signature not in query:
                return self._reply(403, b"expired")
            if "range" in query and query["range"] != [self.headers.get("Range")]:
                return self._reply(403, b"invalid range")
            return self._send_file(server.older.get(query.get("commit", [""])[0], server.folder) / match[2])
        if re.match("(/api/models)?/model(/|$)", path):  # the Hub's oldest models have no owner in their name
            return self._reply(307, headers={"Location": re.sub(r"/model\b", "/org/model", self.path, count=1)})
        kind = "resolvers" if "/resolve" in path else "api"
        if seconds := server.seconds_barred(kind):
            return self._reply(429, headers={"RateLimit": f'"{kind}";r=0;t={seconds}'})
        routes = {
            "/api/models/org/model/tree/([^/]+)": self._send_tree,
            "/api/models/org/model(?:/revision/(.+))?": self._send_revision,
            "/org/model/resolve/([^/]+)/(.+)": self._resolve,
            "/api/resolve-cache/models/org/model/([^/]+)/(.+)": self._send_small_file,
        }
        for pattern, answer in routes.items():
            if match := re.fullmatch(pattern, path):
                commit = server.commit if match[1] in (None, "main", "v1", "refs/pr/1") else match[1]
                for known, folder in {**server.older, server.commit: server.folder}.items():
                    if len(commit) >= 7 and known.startswith(commit):
                        return answer(folder, known, *match.groups()[1:])
                return self._reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        return self._reply(404, headers={"X-Error-Code": "RepoNotFound"})

    def _send_revision(self, folder, commit):
        self._reply(200, json.dumps({"id": "org/model", "sha": commit}).encode())

    def _send_tree(self, folder, commit):
        start, paths = int(self.path.partition("cursor=")[2] or 0), sorted(folder.rglob("*"))
        page = [_tree_entry(folder, path) for path in paths[start : start + 6]]
        following = f"{self.server.url}{urlsplit(self.path).path}?cursor={start + 6}"
        self._reply(
            200, json.dumps(page).encode(), {"Link": f'<{following}>; rel="next"'} if paths[start + 6 :] else {}
        )

    def _resolve(self, folder, commit, name):
        cdn, path = self.server.cdn, folder / name
        if self.command == "HEAD" and not self.server.knows_head:
            return self._reply(405)
        if not path.is_file():
            return self._reply(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if not cdn:
            return self._send_small_file(folder, commit, name)
        if "lfs" not in _tree_entry(folder, path):
            return self._reply(307, headers={"Location": f"/api/resolve-cache/models/org/model/{commit}/{quote(name)}"})
        bound = f"&range={quote(self.headers['Range'])}" if "Range" in self.headers else ""
        # By another host name, since huggingface_hub 1.x takes any port of its own host for the Hub.
        address = f"http://localhost:{cdn.server_port}/signed/{quote(name)}?{cdn.signature}&commit={commit}{bound}"
        return self._reply(302, headers={"Location": address, **_hub_headers(folder, commit, name)})

    def _send_small_file(self, folder, commit, name):
        self._send_file(folder / name, _hub_headers(folder, commit, name))

    def _reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True
        self.connection.close()

    def _send_file(self, path, headers=()):
        fault = self.server.fault(path.name)
        if not path.is_file() or isinstance(fault, int):
            return self._reply(fault or 404)
        if fault == "stall":
            self.server.over.wait()
        if fault in ("reset", "stall"):
            return self._reset()
        status = path.stat()
        headers = {"ETag": f'"{status.st_mtime_ns}"', **dict(headers)}
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not span or fault == "whole":
            return self._reply(200, path.read_bytes(), headers, fault == "cut")
        start, last = int(span[1]), min(int(span[2] or status.st_size), status.st_size - 1)
        if fault == "shifted" and start:  # of the right length, so only Content-Range shows it
            start, last = start - 1, last - 1
        with path.open("rb") as file:
            body = os.pread(file.fileno(), max(0, last + 1 - start), start)
        headers["Content-Range"] = f"bytes {start}-{last}/{status.st_size}"
        return self._reply(206, body[: len(body) // 2] if fault == "short" else body, headers, fault == "cut")

    def _reply(self, status, body=b"", headers=(), cut=False):
        with self.server.lock:
            self.server.sent += len(body) if self.command == "GET" else 0
            self.server.statuses.append(status)
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        self.close_connection = cut
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if cut else body)


def _tree_entry(folder, path):
    name = str(path.relative_to(folder))
    if path.is_dir():
        return {"type": "directory", "path": name, "size": 0, "oid": "0" * 40}
    data = path.read_bytes()
    entry = {"type": "file", "path": name, "size": len(data)}
    entry["oid"] = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
    large = {"lfs": {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 135}}
    return entry | (large if path.suffix == ".safetensors" else {})


def _hub_headers(folder, commit, name):
    entry = _tree_entry(folder, folder / name)
    etag = entry.get("lfs", entry)["oid"]
    return {"X-Repo-Commit": commit, "X-Linked-ETag": f'"{etag}"', "X-Linked-Size": entry["size"]}


def _bucket_listing(server, prefix):
    """ListObjectsV2 with the delimiter "/". The server's `markers` are empty objects that stand for folders."""
    files = {
        f"moe/{path.relative_to(server.folder)}": path.stat() for path in server.folder.rglob("*") if path.is_file()
    }
    objects = {key: (status.st_size, status.st_mtime_ns) for key, status in files.items()}
    objects |= dict.fromkeys(server.markers, (0, 0))
    items = {}
    for key in sorted(name for name in objects if name.startswith(prefix)):
        folder, slash, _ = key.removeprefix(prefix).partition("/")
        items[folder + slash] = (
            f"<CommonPrefixes><Prefix>{prefix}{folder}/</Prefix></CommonPrefixes>"
            if slash
            else f'<Contents><Key>{key}</Key><Size>{objects[key][0]}</Size><ETag>"{objects[key][1]}"</ETag>'
            "<LastModified>2024-01-01T00:00:00Z</LastModified></Contents>"
        )
    return f"<ListBucketResult>{''.join(sorted(items.values()))}</ListBucketResult>".encode()


def point_hub_at(url, cache, setattr=setattr):
    from huggingface_hub import constants, hf_api

    setattr(constants, "ENDPOINT", url)
    setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    setattr(constants, "HF_HUB_CACHE", str(cache))
    setattr(constants, "HF_HUB_OFFLINE", False)
    setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    setattr(hf_api.api, "endpoint", url)


def free_ports(count):
    """They lie below the ports that the system hands out, which gloo or a connection could take meanwhile."""
    ports = set()
    while len(ports) < count:
        with suppress(OSError), socket.create_server(("127.0.0.1", 10_000 + secrets.randbelow(10_000))) as probe:
            ports.add(probe.getsockname()[1])
    return list(ports)


@contextmanager
def s3_server(folder, is_public=False):
    """Yields the storage_options for a server that has the bucket `models`. Anyone can read a public one."""
    from obstore.store import S3Store

    keys = {"accessKey": "test-access-key", "secretKey": "test-secret-key"}
    identities = [{"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "List", "Write"]}]
    if is_public:
        identities.append({"name": "anonymous", "actions": ["Read", "List"]})
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    flags = {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "dir": folder, "s3.config": folder / "s3.json", **ports}
    flags |= {"s3": "true", "master.volumeSizeLimitMB": 64, "volume.max": 32, "master.telemetry": "false"}
    flags |= {"s3.port.iceberg": 0}
    options = {"endpoint": f"http://127.0.0.1:{ports['s3.port']}", "region": "us-east-1"}
    options |= {"access_key_id": keys["accessKey"], "secret_access_key": keys["secretKey"]}
    with (folder / "log").open("w") as log:
        command = [WEED, "server", *(f"-{key}={value}" for key, value in flags.items())]
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        store = S3Store("models", client_options={"allow_http": True}, retry_config={"max_retries": 0}, **options)
        for _ in range(600):
            assert process.poll() is None, (folder / "log").read_text()
            with suppress(Exception):
                store.put("ready", b"yes")
                break
            time.sleep(0.1)
        yield options
    finally:
        process.kill()
        process.wait()


@contextmanager
def counting_proxy(port):
    """Yields a port that leads to `port`, and a list of the sizes of what has come back through it."""
    counts = []

    def pump(source, target, log):
        with suppress(OSError), target:
            while data := source.recv(1 << 16):
                log.append(len(data))
                target.sendall(data)

    def accept(listener):
        with suppress(OSError):
            while client := listener.accept()[0]:
                server = socket.create_connection(("127.0.0.1", port))
                for ends in ((client, server, []), (server, client, counts)):
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, args=(listener,), daemon=True).start()
        yield listener.getsockname()[1], counts
        listener.shutdown(socket.SHUT_RDWR)
