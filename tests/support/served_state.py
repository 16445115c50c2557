"""A small HTTP server that answers as a test says, and one that takes updates into a state dict."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch

from shardload.serving.receiver import UpdateReceiver
from tests.support.ranks import caught


@contextmanager
def answering(reply):
    """Yield the URL of a server whose answer is `reply(request, body)`, a status and a text."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, text = reply(self, json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null"))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        do_POST = do_GET

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class ServedState(dict):
    def __init__(self, tensors, config):
        super().__init__({name: torch.zeros_like(tensor) for name, tensor in tensors.items()})
        self.config, self.loads = config, threading.Semaphore(0)

    @classmethod
    def of(cls, model):
        return cls(model.state_dict(), model.config.to_dict())

    def load_delivered(self):
        self.loads.release()


@contextmanager
def serving(state, on_invitation=lambda: None):
    def reply(request, body):
        if body:
            on_invitation()
            if error := caught(receiver.take, body["update_info"]["invitation"], state, 0, 1):
                return 500, str(error)
        return 200, "{}"

    receiver = UpdateReceiver()
    with answering(reply) as url:
        yield url
