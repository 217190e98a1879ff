"""A real S3 server on the loopback interface, ``rclone serve s3``, behind a proxy that adds latency."""

import asyncio
import multiprocessing
import os
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

BUCKET = "bucket"
_HOST = "127.0.0.1"
_ACCESS_KEY, _SECRET_KEY = "dummy-access-key", "dummy-secret-key"
_START_TIMEOUT_SECONDS = 60


class _Relay(asyncio.Protocol):
    """One side of a proxied connection. It forwards what it receives to ``peer`` after a delay."""

    def __init__(self, delay_seconds: float, peer: "_Relay | None" = None) -> None:
        self.delay_seconds, self.peer = delay_seconds, peer

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        if self.delay_seconds:
            asyncio.get_running_loop().call_later(self.delay_seconds, self.peer.write, data)
        elif data.startswith(b"HTTP/1.1 200 OK") and b"\r\nContent-Range:" in data[:1024]:
            # rclone answers a range with status 200, for which litdata's client would download again.
            self.peer.write(data.replace(b"200 OK", b"206 Partial Content", 1))
        else:
            self.peer.write(data)

    def write(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)

    def connection_lost(self, error: Exception | None) -> None:
        self.peer.transport.close()


async def _serve_proxy(listener: socket.socket, server_port: int, latency_seconds: float) -> None:
    loop = asyncio.get_running_loop()
    listener.setblocking(False)
    while True:
        connection, _ = await loop.sock_accept(listener)
        client = _Relay(latency_seconds)
        _, client.peer = await loop.create_connection(lambda peer=client: _Relay(0, peer), _HOST, server_port)
        await loop.connect_accepted_socket(lambda relay=client: relay, connection)


def _run_proxy(listener: socket.socket, server_port: int, latency_seconds: float) -> None:
    asyncio.run(_serve_proxy(listener, server_port, latency_seconds))


def _wait_for_port(port: int) -> None:
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    while True:
        try:
            return socket.create_connection((_HOST, port)).close()
        except ConnectionRefusedError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)


@contextmanager
def serve_bucket(directory: Path, latency_seconds: float = 0.03) -> Iterator[str]:
    """Serve a bucket in ``directory``, direct the S3 clients of subprocesses to it, and yield its URL."""
    (directory / BUCKET).mkdir(parents=True, exist_ok=True)
    with socket.create_server((_HOST, 0)) as probe:
        port = probe.getsockname()[1]
    options = [f"--addr={_HOST}:{port}", f"--auth-key={_ACCESS_KEY},{_SECRET_KEY}", f"--config={os.devnull}"]
    # By default, rclone hashes the complete object for each request, and reads 16 MB ahead.
    options += ["--etag-hash=", "--buffer-size=0", "--log-level=EMERGENCY"]
    with (
        socket.create_server((_HOST, 0), backlog=1024) as listener,
        subprocess.Popen(["rclone", "serve", "s3", directory, *options]) as server,
    ):
        proxy = multiprocessing.get_context("spawn").Process(
            target=_run_proxy, args=(listener, port, latency_seconds), daemon=True
        )
        proxy.start()
        environment = {
            "AWS_ENDPOINT_URL": f"http://{_HOST}:{listener.getsockname()[1]}",
            "AWS_ACCESS_KEY_ID": _ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": _SECRET_KEY,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            # rclone would return the checksum of the complete object with each range.
            "AWS_REQUEST_CHECKSUM_CALCULATION": "when_required",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": _HOST,
        }
        try:
            _wait_for_port(port)
            with patch.dict(os.environ, environment):
                yield f"s3://{BUCKET}"
        finally:
            proxy.terminate()
            server.terminate()
