"""Open the fsspec file system of a URL, and retry its transient errors without exposing credentials."""

import base64
import logging
import random
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Final

import fsspec

from lit_seq.core import urls

RETRY_TIMEOUT_SECONDS = 120.0
FIRST_RETRY_DELAY_SECONDS = 0.1
_MAX_RETRY_DELAY_SECONDS: Final = 15.0
_MAX_CORRUPT_REPLY_COUNT: Final = 6
_TRANSIENT_STATUSES: Final = {408, 429, *range(500, 600)} - {501, 505}
_CONNECT_TIMEOUT_SECONDS: Final = 15
_READ_TIMEOUT_SECONDS: Final = 60

_logger = logging.getLogger(__name__)
_jitter = random.SystemRandom()  # the global generator belongs to the training run


class CorruptReplyError(OSError):
    """A reply is truncated, or does not match its checksum."""


def call_with_retries[T](
    url: str,
    request: Callable[[Any, str], T],
    delays_seconds: Iterable[float],
    should_retry: Callable[[Exception], bool] = lambda error: True,
) -> T:
    """Return ``request(filesystem, path)`` for ``url``, and repeat it after a transient error.

    Args:
        url: Any URL that fsspec opens.
        request: A function that is safe to repeat.
        delays_seconds: The delay before each retry.
        should_retry: Selects the transient errors to retry.

    Raises:
        CorruptReplyError: Several replies were corrupt.
        OSError: The result of `convert_error` for the last attempt.
    """
    (filesystem, path), delays, corrupt_reply_count = get_filesystem(url), iter(delays_seconds), 0
    while True:
        try:
            return request(filesystem, path)
        except Exception as error:  # each protocol has its own exception classes
            name = urls.redact_url(url)
            corrupt_reply_count += isinstance(error, CorruptReplyError)
            if corrupt_reply_count == _MAX_CORRUPT_REPLY_COUNT:
                message = f"{name} is corrupt: {error}. Delete it, and create it again."
                raise CorruptReplyError(message) from None
            if _is_permanent(error) or not should_retry(error) or (delay := next(delays, None)) is None:
                raise convert_error(error, url) from None
            _logger.debug("Retrying %s (%s)", name, _describe_error(error, url))
        time.sleep(delay)


def iter_backoff_delays() -> Iterator[float]:
    """Yield exponential delays in seconds, with jitter, until `RETRY_TIMEOUT_SECONDS` after the first."""
    # From the first error, because a large transfer may take longer than the timeout.
    deadline, delay_seconds = time.monotonic() + RETRY_TIMEOUT_SECONDS, FIRST_RETRY_DELAY_SECONDS
    while time.monotonic() <= deadline:
        yield delay_seconds * _jitter.uniform(0.5, 1)
        delay_seconds = min(2 * delay_seconds, _MAX_RETRY_DELAY_SECONDS)


def get_filesystem(url: str) -> tuple[Any, str]:
    """Return the file system of ``url``, with the credentials that ``url`` contains, and the path in it.

    Raises:
        ImportError: The protocol needs a package that is not installed.
        OSError: The protocol is unknown, or it connects at once, as FTP does, and that failed.
    """
    try:
        filesystem, path = fsspec.url_to_fs(urls.split_credentials(url)[0], **_get_storage_options(url))
    except ImportError as error:
        remedy = 'pip install ".[s3]"' if url.startswith("s3") else error
        raise ImportError(f"Reading {urls.redact_url(url)} requires another package: {remedy}") from None
    except Exception as error:
        raise convert_error(error, url) from None
    return filesystem, path


def convert_error(error: Exception, url: str) -> OSError:
    """Return ``error`` as an `OSError` that names ``url``, without credentials.

    Raise it ``from None``, because libraries quote signed URLs in their errors.
    """
    name, cause = urls.redact_url(url), _describe_error(error, url)
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError(f"{name} does not exist. Check the URL.")
    if _is_access_denied(error):
        return PermissionError(f"Cannot access {name} ({cause}). Check the credentials.")
    return OSError(f"Cannot access {name} ({cause}). Check the URL and retry.")


def _is_access_denied(error: Exception) -> bool:
    status = getattr(error, "status", None)
    return isinstance(error, PermissionError) or "Credential" in type(error).__name__ or status in (401, 403)


def _is_permanent(error: Exception) -> bool:
    if isinstance(status := getattr(error, "status", None), int):
        return status not in _TRANSIENT_STATUSES
    return _is_access_denied(error) or isinstance(
        error, FileNotFoundError | IsADirectoryError | NotImplementedError | TypeError
    )


def _describe_error(error: Exception, url: str) -> str:
    """Return the class and the message of ``error``, without the credentials of ``url`` or any other."""
    message = f"{type(error).__name__}: {error}"
    return urls.redact(message.replace(urls.split_credentials(url)[0], urls.redact_url(url)))


def _get_storage_options(url: str) -> dict[str, Any]:
    _, user, password = urls.split_credentials(url)
    if not urls.is_http(url):
        keys = ("key", "secret") if url.startswith("s3") else ("username", "password")
        return {key: value for key, value in zip(keys, (user, password), strict=True) if value}
    import aiohttp

    headers = {"Accept-Encoding": "identity"}  # some servers change the ETag of a compressed response
    if user or password:
        headers["Authorization"] = f"Basic {base64.b64encode(f'{user}:{password}'.encode()).decode()}"
    # aiohttp's default timeout limits the complete transfer to five minutes.
    timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_SECONDS, sock_read=_READ_TIMEOUT_SECONDS)
    is_encoded = "%" in url  # encoding a signed URL a second time invalidates its signature
    return {
        "headers": headers,
        "encoded": is_encoded,
        "client_kwargs": {"timeout": timeout, "trust_env": True},
    }
