"""Azurite, Microsoft's own emulator of Azure Blob Storage, on loopback."""

import base64
import hmac
import os
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress
from email.utils import formatdate
from http.client import HTTPConnection

from tests.support.making import ROOT
from tests.support.servers import free_ports

AZURITE = shutil.which("azurite-blob", path=f"{ROOT}/.venv/azurite/node_modules/.bin:{os.environ['PATH']}")
ACCOUNT, KEY = "tester", base64.b64encode(b"a key for the tests").decode()
_FLAGS = ("--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent")


@contextmanager
def azure_server(folder, containers):
    """Yields the storage_options for a server that has these containers."""
    (port,) = free_ports(1)
    command = [AZURITE, "--blobHost", "127.0.0.1", "--blobPort", str(port), *_FLAGS]
    variables = os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"}
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, env=variables, stdout=log, stderr=log)
    try:
        connection = HTTPConnection("127.0.0.1", port)
        while connection.sock is None:
            assert process.poll() is None, (folder / "log").read_text()
            time.sleep(0.1)
            with suppress(ConnectionRefusedError):
                connection.connect()
        for container in containers:
            _make_container(connection, container)
        connection.close()
        yield {"account_name": ACCOUNT, "account_key": KEY, "endpoint": f"http://127.0.0.1:{port}/{ACCOUNT}"}
    finally:
        process.kill()
        process.wait()


def _make_container(connection, name):
    """obstore cannot make one, so this signs the request by Azure's Shared Key scheme."""
    headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
    standard_headers = [""] * 11
    own_headers = [f"{key}:{value}" for key, value in headers.items()]
    lines = ["PUT", *standard_headers, *own_headers, f"/{ACCOUNT}/{ACCOUNT}/{name}", "restype:container"]
    signature = hmac.digest(base64.b64decode(KEY), "\n".join(lines).encode(), "sha256")
    headers["Authorization"] = f"SharedKey {ACCOUNT}:{base64.b64encode(signature).decode()}"
    connection.request("PUT", f"/{ACCOUNT}/{name}?restype=container", headers=headers)
    reply = connection.getresponse()
    body = reply.read()
    assert reply.status == 201, body
