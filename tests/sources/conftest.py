import base64
import threading
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append(self.path)
        if server.failures:
            self.send_error(server.failures.pop())
            return
        body = server.pages.get(self.path, 404)
        if (
            server.credentials
            and self.headers["Authorization"] != f"Basic {base64.b64encode(server.credentials).decode()}"
        ):
            body = 401
        if isinstance(body, int):
            self.send_error(body)
            return
        etag = f'"{zlib.crc32(body)}"'
        is_unchanged = self.headers["If-None-Match"] == etag
        self.send_response(304 if is_unchanged else server.status)
        for name, value in (({"ETag": etag} if server.sends_etag else {}) | server.headers).items():
            self.send_header(name, value)
        if is_unchanged:
            self.end_headers()
            return
        server.transfers.append(self.path)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2])
        server.half_sent.set()
        time.sleep(server.delay_seconds)
        if not server.disconnects:
            self.wfile.write(body[len(body) // 2 :])

    def log_message(self, *args):
        pass


class LocalServer(ThreadingHTTPServer):
    """An HTTP server on the loopback interface. `pages` maps a path to a body or an error status."""

    credentials = None
    delay_seconds = 0
    disconnects = False
    sends_etag = True
    status = 200

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.pages, self.requests, self.half_sent = {}, [], threading.Event()
        self.transfers, self.failures, self.headers = [], [], {}

    def add_page(self, path, body):
        self.pages[path] = body
        return f"http://127.0.0.1:{self.server_port}{path}"

    def handle_error(self, request, client_address):
        """Ignore disconnections, because tests kill their clients."""


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("lit_seq.sources.io.remote_files.RETRY_DELAYS_SECONDS", (0, 0))
    with LocalServer() as instance:
        threading.Thread(target=instance.serve_forever, args=[0.005], daemon=True).start()
        yield instance
        instance.shutdown()
