"""Send thousands of range requests a second from one thread."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Final
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import fsspec
from fsspec.asyn import get_loop

from lit_seq.core import filesystems
from lit_seq.core.remote_path import RemotePath

_MAX_CONCURRENT_REQUESTS: Final = 96
_MAX_THREADS: Final = 32
_TIMEOUT_SECONDS: Final = 10
_SIGNATURE_LIFETIME_SECONDS: Final = 24 * 3600
_MAX_CONSECUTIVE_FALLBACKS: Final = 4 * _MAX_CONCURRENT_REQUESTS

_logger = logging.getLogger(__name__)


@dataclass(slots=True)
class RangeRequest:
    """A request for the bytes from ``start`` to ``stop`` of the file ``name``.

    Attributes:
        verify: Raises `CorruptReplyError` unless its argument is those bytes.
        reply: Receives the verified bytes, or the `OSError` that remains after all retries.
    """

    name: str
    start: int
    stop: int
    verify: Callable[[bytes], None]
    reply: Future[bytes] = field(default_factory=Future)


class RangeRequestQueue:
    """Sends requests for the files under ``root`` concurrently, in order, on fsspec's event loop.

    A request through s3fs takes five times the CPU time of a plain HTTP request. So on S3, the first attempt
    uses a presigned URL, which stays in memory. Retries, and other protocols, use the file system.
    """

    def __init__(self, root: RemotePath) -> None:
        self._root = root
        self._requests: deque[RangeRequest] = deque()
        self._workers: set[asyncio.Task[None]] = set()
        self._executor = ThreadPoolExecutor(_MAX_THREADS, "lit_seq-request")
        self._client = _PresignedClient(root) if root.is_s3 else None
        self._fallback_count = 0

    def submit(self, requests: Sequence[RangeRequest], *, is_urgent: bool = False) -> None:
        """Queue ``requests``, from any thread. Urgent ones are sent before those that are waiting."""
        if requests:
            get_loop().call_soon_threadsafe(self._enqueue, requests, is_urgent)

    def _enqueue(self, requests: Sequence[RangeRequest], is_urgent: bool) -> None:
        if is_urgent:
            self._requests.extendleft(reversed(requests))
        else:
            self._requests.extend(requests)
        for _ in range(min(len(requests), _MAX_CONCURRENT_REQUESTS - len(self._workers))):
            self._workers.add(asyncio.create_task(self._send_requests()))

    async def _send_requests(self) -> None:
        while self._requests:
            request = self._requests.popleft()
            try:
                request.reply.set_result(await self._send_request(request))
            except Exception as error:
                request.reply.set_exception(error)
        self._workers.discard(asyncio.current_task())

    async def _send_request(self, request: RangeRequest) -> bytes:
        if client := self._client:
            try:
                request.verify(data := await client.read(request))
            except Exception:  # the file system reports the error if it persists
                await asyncio.sleep(filesystems.FIRST_RETRY_DELAY_SECONDS)
            else:
                self._fallback_count = 0
                return data
        arguments = request.start, request.stop, request.verify
        read_range = (self._root / request.name).read_range
        data = await asyncio.get_running_loop().run_in_executor(self._executor, read_range, *arguments)
        self._fallback_count += 1
        if self._client and self._fallback_count > _MAX_CONSECUTIVE_FALLBACKS:
            self._client = None
            _logger.warning(
                f"{self._root} rejects presigned requests, so reading from it is slower. Check that "
                "AWS_DEFAULT_REGION is the bucket's region."
            )
        return data


class _PresignedClient:
    """Reads S3 objects over HTTP, with the endpoint and the credentials of their file system."""

    def __init__(self, root: RemotePath) -> None:
        import aiohttp  # slow to import

        filesystem, self._root_path = filesystems.get_filesystem(root.url)
        # By default, botocore presigns with signature version 2, which new buckets reject.
        config = {"signature_version": "s3v4"} | filesystem.config_kwargs
        self._signer = type(filesystem)(**filesystem.storage_options | {"config_kwargs": config})
        timeout = aiohttp.ClientTimeout(sock_connect=_TIMEOUT_SECONDS, sock_read=_TIMEOUT_SECONDS)
        self._http = fsspec.filesystem("http", client_kwargs={"timeout": timeout, "auto_decompress": False})
        self._targets: dict[str, tuple[Any, str | None]] = {}
        self._signing_lock = asyncio.Lock()  # concurrent first calls would each create a client

    async def read(self, request: RangeRequest) -> bytes:
        # A URL is kept only while it works: it expires, and so may the credentials that signed it.
        url, proxy = target = self._targets.get(request.name) or await self._sign(request.name)
        self._targets[request.name] = target
        headers = {"Range": f"bytes={request.start}-{request.stop - 1}"}
        session = await self._http.set_session()
        async with session.get(url, headers=headers, proxy=proxy, allow_redirects=False) as response:
            if response.status >= 300:
                self._targets.pop(request.name, None)
                raise OSError(f"status {response.status}")
            return bytes(await response.read())

    async def _sign(self, name: str) -> tuple[Any, str | None]:
        from yarl import URL

        async with self._signing_lock:
            url = await self._signer._url(f"{self._root_path}/{name}", _SIGNATURE_LIFETIME_SECONDS)
        scheme, host, *_ = urlsplit(url)
        # aiohttp's `trust_env` would read the environment on a thread for each request.
        return URL(url, encoded=True), None if proxy_bypass(host) else getproxies().get(scheme)
