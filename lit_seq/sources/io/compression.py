"""Read the bytes of a file, with decompression and a limit on the decompressed size."""

import bz2
import io
import lzma
from collections.abc import Buffer, Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any, Protocol, cast

import pyarrow as pa

from lit_seq.core import zlib_backend
from lit_seq.sources.io.local_file import LocalFile

try:
    zstd: Any = import_module("compression.zstd")
except ImportError:  # Python was built without it, or is older than 3.14
    zstd = None

# Text compresses about 4 times and logs 50 times. A higher ratio indicates a decompression bomb.
MAX_COMPRESSION_RATIO = 200
BASE_LIMIT_BYTES = 512 << 20
_READ_BYTES = 1 << 16
_SKIP_BYTES = 1 << 20
_CODEC_ERRORS = (OSError, EOFError, zlib_backend.error, lzma.LZMAError, zstd.ZstdError if zstd else OSError)


def check_decompressed_size(file: LocalFile, size: int) -> None:
    """Raise `ValueError` if ``size`` bytes of output exceed the decompression limit of ``file``."""
    if size > BASE_LIMIT_BYTES + MAX_COMPRESSION_RATIO * file.path.stat().st_size:
        raise ValueError(
            f"{file.name} expands to more than {MAX_COMPRESSION_RATIO} times its size plus "
            f"{BASE_LIMIT_BYTES >> 20} MiB. If you trust the file, store it uncompressed."
        )


class Readable(Protocol):
    """A binary stream."""

    def read(self, size: int, /) -> bytes:
        """Return the next ``size`` bytes, or fewer at the end of the file."""


class MultiStreamReader:
    """A reader of concatenated and zero-padded streams, for a decompressor of the standard library."""

    # `lzma.open` and `bz2.open` silently drop the rest of a file after padding or a corrupt stream header.
    def __init__(self, compressed: Readable, create_decompressor: Callable[[], Any]) -> None:
        self._compressed, self._create_decompressor = compressed, create_decompressor
        self._decompressor = create_decompressor()

    def read(self, size: int) -> bytes:
        """Return the next ``size`` bytes, or fewer at the end of the file."""
        parts = []
        while size:
            data = b""
            if self._decompressor.eof:
                data = self._decompressor.unused_data.lstrip(b"\0")
                while not data and (padded := self._compressed.read(_READ_BYTES)):
                    data = padded.lstrip(b"\0")
                if not data:
                    break
                self._decompressor = self._create_decompressor()
            elif self._decompressor.needs_input and not (data := self._compressed.read(_READ_BYTES)):
                raise EOFError("it ends within a stream")
            parts.append(self._decompressor.decompress(data, size))
            size -= len(parts[-1])
        return b"".join(parts)


class _ShortReader(io.RawIOBase):
    """Limits the size of each read, so that the position of ``stream`` shows the compression ratio."""

    def __init__(self, stream: pa.NativeFile) -> None:
        self._stream = stream

    def readinto(self, buffer: Buffer) -> int:
        return int(self._stream.readinto(memoryview(buffer)[:_READ_BYTES]))


class DecompressedStream:
    """The content of a compressed file. It enforces the decompression limit, and its errors name the file."""

    def __init__(self, file: LocalFile, stack: ExitStack, checks_ahead: bool) -> None:
        self._file, self._stack, self._checks_ahead, self._total_size = file, stack, checks_ahead, 0
        self._uses_arrow = file.compression not in ("gzip", "xz")
        self._stream = self._open_stream()

    def read(self, size: int) -> bytes:
        """Return the next ``size`` bytes, or fewer at the end of the file."""
        try:
            data = self._decompress(size)
        except _CODEC_ERRORS as error:
            raise self._file.create_corruption_error(error) from None
        self._total_size += len(data)
        check_decompressed_size(self._file, self._total_size)
        if self._checks_ahead and self._total_size > max(
            MAX_COMPRESSION_RATIO * self._input.tell(), _SKIP_BYTES
        ):
            # Decompression alone reaches the limit much sooner than the consumer of the records does.
            self._checks_ahead = False
            stream = DecompressedStream(self._file, self._stack, checks_ahead=False)
            while stream.read(_SKIP_BYTES):
                pass
        return data

    def _decompress(self, size: int) -> bytes:
        try:
            return self._stream.read(size)
        except OSError:
            if not self._uses_arrow or (self._file.compression == "zstd" and zstd is None):
                raise
        # Arrow is faster, but rejects zero padding and zstd windows above 128 MiB.
        self._uses_arrow = False
        self._stream = self._open_stream()
        for offset in range(0, self._total_size, _SKIP_BYTES):
            self._stream.read(min(_SKIP_BYTES, self._total_size - offset))
        return self._stream.read(size)

    def _open_stream(self) -> Readable:
        self._input = self._stack.enter_context(pa.OSFile(str(self._file.path)))
        if not self._input.size():  # the codecs would return empty content
            raise self._file.create_corruption_error("it is empty")
        if self._uses_arrow:
            return cast(Readable, pa.CompressedInputStream(self._input, self._file.compression))
        if self._file.compression == "gzip":
            return zlib_backend.GzipFile(fileobj=_ShortReader(self._input), mode="rb")
        if self._file.compression == "zstd":
            parameter = zstd.DecompressionParameter.window_log_max
            options = {parameter: parameter.bounds()[1]}
            return MultiStreamReader(self._input, lambda: zstd.ZstdDecompressor(options=options))
        is_xz = self._file.compression == "xz"
        return MultiStreamReader(self._input, lzma.LZMADecompressor if is_xz else bz2.BZ2Decompressor)


@contextmanager
def open_binary(file: LocalFile) -> Iterator[Readable]:
    """Open ``file``, or its range, for ``read(size)``, and decompress it if its extension names a codec."""
    with ExitStack() as stack:
        if file.compression:
            yield DecompressedStream(file, stack, checks_ahead=True)
        else:
            stream = stack.enter_context(pa.OSFile(str(file.path)))
            yield (
                stream.get_stream(file.range.start, file.range.stop - file.range.start)
                if file.range
                else stream
            )
