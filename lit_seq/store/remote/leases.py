"""Advisory locks in object storage, with which the nodes of a cluster divide a build."""

import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Final

from lit_seq.core.filesystems import get_filesystem
from lit_seq.core.remote_path import RemotePath

HEARTBEAT_SECONDS = 5.0
TIMEOUT_SECONDS = 30.0
_POLL_SECONDS: Final = 0.5


@contextmanager
def hold_lease(path: RemotePath, owner: str, *, wait: bool) -> Iterator[bool]:
    """Hold the lease ``path`` during the block. Without ``wait``, yield False if another owner has it.

    A lease is taken over if its heartbeat stops, or if it names ``owner``, whose processes the caller must
    exclude with a local lock. The block also runs if the storage cannot create a file exclusively.
    """
    filesystem, name = get_filesystem(path.url)

    def write_lease(mode: str = "overwrite") -> None:
        filesystem.pipe_file(name, f"{owner} {secrets.token_hex(8)}".encode(), mode=mode)

    def read_other_lease() -> bytes | None:
        """Create the lease, or return its content if another owner has it."""
        try:
            write_lease("create")
        except FileExistsError:
            with suppress(FileNotFoundError):
                content = path.read_bytes()
                return None if content.startswith(f"{owner} ".encode()) else content
        except Exception:  # a lease only avoids duplicate work, whose own requests report the error
            pass
        return None

    last_content, deadline = None, 0.0
    while (content := read_other_lease()) is not None:
        if not wait:
            yield False
            return
        if content != last_content:  # only a change is evaluated, because clocks may differ
            last_content, deadline = content, time.monotonic() + TIMEOUT_SECONDS
        if time.monotonic() > deadline:
            break
        time.sleep(_POLL_SECONDS)
    stop_event = threading.Event()

    def renew_until_stopped() -> None:
        while not stop_event.wait(HEARTBEAT_SECONDS):
            with suppress(Exception):
                write_lease()

    (thread := threading.Thread(target=renew_until_stopped, name="lit_seq-lease", daemon=True)).start()
    try:
        yield True
    finally:
        stop_event.set()
        thread.join()
        with suppress(Exception):
            filesystem.rm_file(name)
