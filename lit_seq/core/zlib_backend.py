"""The implementation of zlib's formats. ISA-L decompresses 3 times and computes a CRC-32 16 times as fast."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

__all__ = ["GzipFile", "crc32", "error"]

if TYPE_CHECKING or not find_spec("isal"):  # it has no wheels for some platforms
    from gzip import GzipFile
    from zlib import crc32, error
else:
    from isal.igzip import GzipFile
    from isal.isal_zlib import crc32, error
