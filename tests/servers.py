"""Real servers on loopback: a web server that can misbehave and play the Hub, and SeaweedFS for S3."""

import hashlib
import json
import os
import re
import shutil
import socket
import struct
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34
WEED = shutil.which("weed", path=f"{sys.prefix}/seaweedfs/bin:{os.environ['PATH']}")


class WebServer(ThreadingHTTPServer):
    """Serves `folder` by range under /files, and as the Hub's org/model, whose files are redirected to `cdn`."""

    daemon_threads, request_queue_size = True, 256

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.url = Path(folder), f"http://127.0.0.1:{self.server_port}"
        self.delay, self.token, self.cdn, self.signature = 0, None, None, "signature-1"
        self.fault = lambda name: None
        self.requests, self.sent, self.running, self.most_at_once = [], 0, 0, 0
        self.lock, self.over = threading.Lock(), threading.Event()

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
        server = self.server
        if server.token and self.headers.get("Authorization") != f"Bearer {server.token}":
            return self._reply(401, headers={"X-Error-Code": "RepoNotFound"})
        if path.startswith("/api/models/org/model/tree/"):
            return self._reply(200, json.dumps([_tree_entry(each) for each in server.folder.iterdir()]).encode())
        if match := re.fullmatch("/api/models/org/model(/revision/(.*))?", path):
            known = match[2] in (None, "main", "v1", COMMIT)
            body = json.dumps({"id": "org/model", "sha": COMMIT}).encode()
            return self._reply(200, body) if known else self._reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        if not (match := re.fullmatch(f"(/files|/signed|/org/model/resolve/{COMMIT})/(.+)", path)):
            return self._reply(404, headers={"X-Error-Code": "RepoNotFound"})
        if match[1] == "/signed" and not self.path.endswith(server.signature):
            return self._reply(403)
        if server.cdn and path.endswith(".safetensors"):
            return self._reply(302, headers={"Location": f"{server.cdn.url}/signed/{match[2]}?{server.cdn.signature}"})
        return self._send_file(server.folder / match[2])

    def _send_file(self, path):
        fault = self.server.fault(path.name)
        if not path.is_file() or isinstance(fault, int):
            return self._reply(fault or 404)
        if fault == "stall":
            self.server.over.wait()
        if fault in ("reset", "stall"):
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
            return self.connection.close()
        status = path.stat()
        headers = {"ETag": f'"{status.st_mtime_ns}"', "X-Repo-Commit": COMMIT}
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not span or fault == "whole":
            return self._reply(200, path.read_bytes(), headers)
        start, last = int(span[1]), min(int(span[2] or status.st_size), status.st_size - 1)
        if fault == "shifted" and start:  # of the right length, so only Content-Range shows it
            start, last = start - 1, last - 1
        with path.open("rb") as file:
            body = os.pread(file.fileno(), max(0, last + 1 - start), start)
        headers["Content-Range"] = f"bytes {start}-{last}/{status.st_size}"
        return self._reply(206, body[: len(body) // 2] if fault == "short" else body, headers, fault == "cut")

    def _reply(self, status, body=b"", headers=(), cut=False):
        with self.server.lock:
            self.server.sent += len(body)
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        self.close_connection = cut
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if cut else body)


def _tree_entry(path):
    data = path.read_bytes()
    entry = {"type": "file", "path": path.name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
    large = {"lfs": {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 135}}
    return entry | (large if path.suffix == ".safetensors" else {})


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def s3_server(folder):
    """Yields the storage_options for a server that has the bucket `models`."""
    from obstore.store import S3Store

    keys = {"accessKey": "test-access-key", "secretKey": "test-secret-key"}
    identity = {"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "List", "Write"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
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
