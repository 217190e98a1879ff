"""An S3 server on the loopback interface, which records requests and can corrupt its replies."""

import logging
import os
import threading
from contextlib import contextmanager
from functools import cache

import pytest

BUCKET = "corpus"
ACCESS_KEY, SECRET_KEY = "dummy-access-key", "dummy-secret-key"


class S3Server:
    """A WSGI application around moto.

    Attributes:
        requests: The method, the path and the `Range` header of each request.
        select_fault: Takes those three, and returns None, "truncate", "corrupt" or an error status.
        filesystem: A client.
    """

    def __init__(self, application):
        self._application, self.requests, self.filesystem = application, [], None
        self.select_fault = lambda *request: None

    def __call__(self, environment, start_response):
        from werkzeug.wrappers import Response

        request = environment["REQUEST_METHOD"], environment["PATH_INFO"], environment.get("HTTP_RANGE")
        self.requests.append(request)
        if isinstance(fault := self.select_fault(*request), int):
            return Response(status=fault)(environment, start_response)
        response = Response.from_app(self._application, environment)
        if fault and response.status_code < 300:
            body = bytearray(response.get_data())
            body[len(body) // 2] ^= 1
            # The headers stay consistent with the body, so only a checksum or the expected size detects it.
            response.set_data(bytes(body[: len(body) // 2] if fault == "truncate" else body))
            for name in [name for name, _ in response.headers if name.lower().startswith("x-amz-checksum")]:
                del response.headers[name]
        return response(environment, start_response)


@cache
def start_server():
    """Start the server, and direct every S3 client to it.

    Both last as long as the process, because a request that a test left in flight must reach no other host.
    """
    s3fs, moto = pytest.importorskip("s3fs"), pytest.importorskip("moto.server")
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    application = S3Server(moto.DomainDispatcherApplication(lambda _: moto.create_backend_app("s3")))
    server = make_server("127.0.0.1", 0, application, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    os.environ |= {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_MAX_ATTEMPTS": "1",  # botocore's own retries would hide the absence of lit_seq's
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }
    s3fs.S3FileSystem.clear_instance_cache()
    application.filesystem = s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
    return application


@contextmanager
def serve_bucket(monkeypatch):
    """Yield the server with the empty bucket `BUCKET`."""
    monkeypatch.setattr("lit_seq.core.filesystems.FIRST_RETRY_DELAY_SECONDS", 0.001)
    monkeypatch.setattr("lit_seq.core.filesystems.RETRY_TIMEOUT_SECONDS", 20)
    server = start_server()
    server.filesystem.mkdir(BUCKET)
    server.requests.clear()
    yield server
    server.select_fault = lambda *request: None
    server.filesystem.rm(BUCKET, recursive=True)


def fail_first_attempts(faults, method="GET", path_part=""):
    """Return a `select_fault` that applies each of ``faults`` once to every distinct matching request."""
    remaining = {}

    def select_fault(*request):
        if request[0] == method and path_part in request[1] and request[1].count("/") > 1:
            return next(remaining.setdefault(request, iter(faults)), None)
        return None

    return select_fault
